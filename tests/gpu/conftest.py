"""These tests use a CUDA GPU if there is one, and Triton's interpreter on the CPU otherwise."""

import os

import torch

# Triton reads this when it is first imported.
os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")
