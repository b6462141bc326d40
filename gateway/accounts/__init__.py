"""Keys, their limits and the usage ledger, and the store that holds them."""
