"""Keeps a cache in main memory from taking pages before tokens are written to them.

libllama zeroes its whole cache at the start, which touches every page. A fresh mapping reads as
zeros too, and costs nothing until it is written. So ggml's CPU buffers get another `clear`.
"""

import ctypes
import mmap
from ctypes import c_int, c_size_t, c_void_p

# From ggml-backend-impl.h, and so for `CHECKED_RELEASES` only: where these two stand among the
# function pointers that a buffer type and a buffer begin with.
_ALLOC_BUFFER, _CLEAR = 1, 9
# The same on Linux and macOS. Python's `mmap` has no name for it.
_MAP_FIXED = 0x10
_REPLACING = mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED
_LEAST_BYTES = 1 << 20

_Allocate = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_size_t)
_Clear = ctypes.CFUNCTYPE(None, c_void_p, ctypes.c_uint8)
_map = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, ctypes.c_int64)(
    ("mmap", ctypes.CDLL(None))
)


def clear_lazily(libllama: ctypes.CDLL) -> object:
    """The result holds the callbacks, and must live as long as the process."""
    base_of = ctypes.CFUNCTYPE(c_void_p, c_void_p)(("ggml_backend_buffer_get_base", libllama))
    size_of = ctypes.CFUNCTYPE(c_size_t, c_void_p)(("ggml_backend_buffer_get_size", libllama))
    cpu = _pointers(ctypes.CFUNCTYPE(c_void_p)(("ggml_backend_cpu_buffer_type", libllama))())
    stock = _Allocate(cpu[_ALLOC_BUFFER])

    def allocate(kind: int, size: int) -> int | None:
        buffer: int | None = stock(kind, size)
        if buffer and size >= _LEAST_BYTES:
            _pointers(buffer)[_CLEAR] = ctypes.cast(clear, c_void_p)
        return buffer

    clear = _Clear(lambda buffer, value: fill(base_of(buffer), size_of(buffer), value))
    cpu[_ALLOC_BUFFER] = ctypes.cast(callback := _Allocate(allocate), c_void_p)
    return callback


def fill(start: int, size: int, value: int) -> None:
    """As `memset`. The pages at the two ends may hold other data, so only those are written."""
    head, tail = -start % mmap.PAGESIZE, (start + size) % mmap.PAGESIZE
    pages, length = start + head, size - head - tail
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if value or _map(pages, length, access, _REPLACING, -1, 0) != pages:
        ctypes.memset(start, value, size)
        return
    ctypes.memset(start, 0, head)
    ctypes.memset(pages + length, 0, tail)


def _pointers(address: int) -> "ctypes._Pointer[c_void_p]":
    return ctypes.cast(address, ctypes.POINTER(c_void_p))
