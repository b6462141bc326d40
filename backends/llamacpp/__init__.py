"""GGUF models through libllama."""
