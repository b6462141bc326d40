"""Requests and replies as Ollama has them."""
