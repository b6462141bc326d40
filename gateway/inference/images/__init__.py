"""From the images of a conversation to their files, and on to a model or an upstream."""
