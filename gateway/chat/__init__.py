"""Conversations: from one to a prompt and a grammar, and from a model's text to events."""
