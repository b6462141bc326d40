"""Safetensors models through transformers, with our own attention and KV pool."""
