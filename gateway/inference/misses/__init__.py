"""Says why a prompt was not in the cache, from the same key's earlier prompts alone."""
