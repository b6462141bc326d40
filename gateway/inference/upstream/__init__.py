"""Models that other OpenAI-compatible servers run, behind our keys, limits and ledger."""
