"""Calls to ggml's functions for building and running a graph."""

import ctypes
from typing import Any


class ContextMemory(ctypes.Structure):
    """`ggml_init_params`."""

    _fields_ = (
        ("size", ctypes.c_size_t),
        ("buffer", ctypes.c_void_p),
        ("is_metadata_only", ctypes.c_bool),
    )


def call_ggml(libllama: ctypes.CDLL, name: str, *arguments: Any) -> ctypes.c_void_p:
    # Indexing gives a new function object, so the bindings' own keep their types.
    function = libllama[f"ggml_{name}"]
    function.restype = ctypes.c_void_p
    return ctypes.c_void_p(function(*arguments))
