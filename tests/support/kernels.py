"""Decides whether our CPU kernels ought to load, without asking the code that loads them."""

import re
import shutil
from importlib.metadata import distribution
from pathlib import Path

import pytest


def require_kernels():
    """Skips on a machine that they are not for. On any other, fails if they did not load."""
    from backends.llamacpp.library import kernels

    cpu, package = Path("/proc/cpuinfo"), distribution("llama-cpp-python")
    constraints = (Path(__file__).parents[2] / "constraints.txt").read_text()
    pinned = re.search(r"(?mi)^llama.cpp.python==(\S+)", constraints)[1]
    if not (cpu.exists() and "avx2" in cpu.read_text().split()):
        pytest.skip("the kernels are for Linux on a processor with AVX2")
    if package.version != pinned:
        pytest.skip(f"the kernels are for llama-cpp-python {pinned}")
    if not shutil.which("cc"):
        pytest.skip("needs the program cc")
    assert kernels.obstacle is None, f"the kernels did not load: {kernels.obstacle}"


def use_an_old_compiler(folder, monkeypatch):
    """It knows no instructions beyond AVX2, and takes a quarter of the time."""
    real = shutil.which("cc")
    (folder / "cc").write_text(f'#!/bin/sh\ncase "$*" in *avx512*) exit 1;; esac\n{real} "$@" -O1')
    (folder / "cc").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=":")
