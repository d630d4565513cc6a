"""A trainer's part in a step: committing it, recovering from a fault, and the state it carries."""
