"""What a job is created from, and what it is saved and exported to."""
