"""Several workers for one model, on this machine or on a Ray cluster."""
