"""The worker process that runs a model, and the gateway's end of the line to it."""
