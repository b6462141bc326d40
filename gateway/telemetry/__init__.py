"""What an operator sees of each request: a log line, metrics and a span."""
