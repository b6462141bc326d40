"""Compiles the kernels into this Python environment, so that no start has to."""

from backends.llamacpp.kernels.building import built
from backends.system.logs import one_line

try:
    print(f"Hearthgate's CPU kernels are in {built(installs=True)}.")
except OSError as error:
    print(f"Hearthgate's CPU kernels are off, and llama.cpp's will run: {one_line(error)}.")
