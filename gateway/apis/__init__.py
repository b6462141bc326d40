"""The APIs, a folder each. `registry.py` lists them."""
