"""Speculation: guesses at a reply's next tokens, which one forward pass checks together."""
