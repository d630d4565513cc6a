"""What the adapters of training frameworks share. It imports none of those frameworks."""
