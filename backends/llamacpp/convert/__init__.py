"""Safetensors to GGUF conversion: by our converter, which needs no torch, or by llama.cpp's."""
