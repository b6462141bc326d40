"""Keeps weights away from ggml's AMX kernels where they would crash.

Before version 14, GCC's `_tile_loadconfig` says that it reads 8 bytes and not 64. The optimiser
then drops most of ggml's tile configuration, and the first product is a segmentation fault.

ggml also configures a thread's tiles only once, so it cannot share them with our kernels.
"""

import ctypes
import re
from itertools import takewhile
from pathlib import Path
from typing import Any

_FIRST_SOUND_GCC = 14


def is_miscompiled(library: bytes) -> bool:
    versions = re.findall(rb"GCC: \([^)]*\) (\d+)\.", library)
    return any(int(version) < _FIRST_SOUND_GCC for version in versions)


def avoid_if_unsafe(libllama: ctypes.CDLL, folder: Path, *, is_shared: bool) -> None:
    """No setting turns off AMX alone, so it is taken off ggml's list of buffer types."""
    libraries = folder.glob("libggml-cpu.so")
    if is_shared or any(is_miscompiled(file.read_bytes()) for file in libraries):
        name_of = _function(libllama, "ggml_backend_buft_name", ctypes.c_char_p)
        listed = extra_buffer_types(libllama)
        kept = [each for each in takewhile(bool, listed) if name_of(each) != b"AMX"]
        for at, each in enumerate([*kept, None]):
            listed[at] = each


def extra_buffer_types(libllama: ctypes.CDLL) -> Any:
    """An array that ends with a null."""
    pointer = ctypes.c_void_p
    registry = _function(libllama, "ggml_backend_cpu_reg", pointer)(None)
    find = ctypes.CFUNCTYPE(pointer, pointer, ctypes.c_char_p)
    address = find(("ggml_backend_reg_get_proc_address", libllama))(
        registry, b"ggml_backend_dev_get_extra_bufts"
    )
    return ctypes.CFUNCTYPE(ctypes.POINTER(pointer), pointer)(address)(None)


def _function(libllama: ctypes.CDLL, name: str, result: Any) -> Any:
    return ctypes.CFUNCTYPE(result, ctypes.c_void_p)((name, libllama))
