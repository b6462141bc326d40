"""Safetensors to GGUF conversion, without torch."""
