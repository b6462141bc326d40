"""Keeps cached prompts in host memory and on disk, below the runtime's live cache."""
