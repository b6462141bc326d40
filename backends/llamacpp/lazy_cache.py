"""Keeps libllama from holding pages of main memory that it does not use.

libllama zeroes its whole cache at the start, which touches every page. A fresh mapping reads as
zeros too, and costs nothing until it is written. So ggml's CPU buffers get another `clear`.
"""

import ctypes
import mmap
import sys
from ctypes import c_int, c_size_t, c_void_p
from pathlib import Path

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


def release_pages(files: list[Path]) -> None:
    """Those of mapped files. Any that are still needed come back from the system's file cache."""
    if sys.platform == "linux":
        paths = {str(file.resolve()) for file in files}
        for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
            addresses, access, *_, path = line.split(maxsplit=5)
            if path in paths and access == "r--s":
                start, end = (int(each, 16) for each in addresses.split("-"))
                ctypes.CDLL(None).madvise(
                    c_void_p(start), c_size_t(end - start), mmap.MADV_DONTNEED
                )


def _pointers(address: int) -> "ctypes._Pointer[c_void_p]":
    return ctypes.cast(address, ctypes.POINTER(c_void_p))
