"""Keeps loading from holding the weights two or three times over."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _keep_freed_blocks_up_to(size: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, size)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * size)
        libc.malloc_trim(0)


@contextmanager
def lean_loading() -> Iterator[None]:
    """Each weight is converted and then fused, and neither earlier copy should stay resident.

    glibc keeps freed blocks for reuse, which only pays once steps are running.
    """
    _keep_freed_blocks_up_to(1 << 18)
    try:
        yield
    finally:
        _keep_freed_blocks_up_to(1 << 25)
