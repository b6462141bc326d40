"""Weights that stay in 8 or 4 bits: reading them, making them, and multiplying by them."""
