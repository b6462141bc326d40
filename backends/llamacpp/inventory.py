"""Lists a GGUF file's tensors, through ggml: the `gguf` package takes seconds over a vocabulary."""

import ctypes
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from backends.artifacts.sources import split_parts
from backends.base import TensorInfo
from backends.llamacpp.library import lib


class _InitParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))


def _function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, lib._lib))


_TENSOR = ctypes.c_void_p, ctypes.c_int64
_open = _function("gguf_init_from_file", ctypes.c_void_p, ctypes.c_char_p, _InitParams)
_close = _function("gguf_free", None, ctypes.c_void_p)
_count = _function("gguf_get_n_tensors", ctypes.c_int64, ctypes.c_void_p)
_name = _function("gguf_get_tensor_name", ctypes.c_char_p, *_TENSOR)
_sizes = _function("gguf_get_tensor_ne", ctypes.POINTER(ctypes.c_int64), *_TENSOR)
_type = _function("gguf_get_tensor_type", ctypes.c_int, *_TENSOR)
_bytes = _function("gguf_get_tensor_size", ctypes.c_size_t, *_TENSOR)
_data_start = _function("gguf_get_data_offset", ctypes.c_size_t, ctypes.c_void_p)
_offset = _function("gguf_get_tensor_offset", ctypes.c_size_t, *_TENSOR)
_find_key = _function("gguf_find_key", ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p)
_value_type = _function("gguf_get_kv_type", ctypes.c_int, *_TENSOR)
_text = _function("gguf_get_val_str", ctypes.c_char_p, *_TENSOR)
_TEXT_TYPE = 8
_type_name = _function("ggml_type_name", ctypes.c_char_p, ctypes.c_int)


def list_tensors(path: Path) -> list[TensorInfo]:
    return [each for name in split_parts(path.name) for each in _of_file(path.with_name(name))]


def tensor_starts(path: Path) -> dict[str, int]:
    """Where each tensor's bytes start in a sound file."""
    file = _open(os.fsencode(path), _InitParams(True, None))
    try:
        names = (_name(file, at).decode(errors="replace") for at in range(_count(file)))
        return {name: _data_start(file) + _offset(file, at) for at, name in enumerate(names)}
    finally:
        _close(file)


def is_whole(path: Path) -> bool:
    """Whether the file has a sound header, and is long enough for the tensors that it lists."""
    if not (path.exists() and (file := _open(os.fsencode(path), _InitParams(True, None)))):
        return False
    try:
        ends = [_offset(file, at) + _bytes(file, at) for at in range(_count(file))]
        return bool(ends and _data_start(file) + max(ends) <= path.stat().st_size)
    finally:
        _close(file)


def read_text(path: Path, key: str) -> str:
    """From the metadata of a file that is whole. Empty if it has no such text."""
    file = _open(os.fsencode(path), _InitParams(True, None))
    at = _find_key(file, key.encode())
    text = _text(file, at) if at >= 0 and _value_type(file, at) == _TEXT_TYPE else b""
    _close(file)
    return text.decode(errors="replace")


def _of_file(path: Path) -> Iterator[TensorInfo]:
    if not (file := _open(os.fsencode(path), _InitParams(True, None))):
        return
    try:
        for at in range(_count(file)):
            # ggml gives four sizes, the innermost first.
            sizes = _sizes(file, at)[:4]
            while len(sizes) > 1 and sizes[-1] == 1:
                sizes.pop()
            name, dtype = _name(file, at).decode(errors="replace"), _type_name(_type(file, at))
            yield TensorInfo(name, tuple(sizes[::-1]), dtype.decode().upper(), _bytes(file, at))
    finally:
        _close(file)
