"""Runs llama.cpp's own converter, for the models that ours does not take."""
