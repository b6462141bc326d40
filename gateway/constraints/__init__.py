"""From what a request asks of its reply to a grammar that enforces it."""
