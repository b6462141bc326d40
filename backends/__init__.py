"""Model execution. Knows nothing of HTTP or of OpenAI's wire format."""
