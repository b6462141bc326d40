"""A model's files: where they come from, and how checkpoints and adapters are read."""
