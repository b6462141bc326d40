"""Keys, their limits, and the usage ledger."""
