"""Keeps loading from holding the weights two or three times over."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import safetensors
from transformers import modeling_utils

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _read_without_mapping(*arguments: Any, **options: Any) -> Any:
    return safetensors.safe_open(*arguments, **options | {"backend": "pread"})


def _keep_freed_blocks_up_to(size: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, size)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * size)
        libc.malloc_trim(0)


@contextmanager
def lean_loading() -> Iterator[None]:
    """Each weight is converted and then fused, and neither earlier copy should stay resident.

    A mapped file stays as long as any one tensor uses it, and transformers has no setting for
    reading instead. glibc keeps freed blocks for reuse, which only pays once steps are running.
    """
    names = vars(modeling_utils)
    original, names["safe_open"] = names.get("safe_open"), _read_without_mapping
    _keep_freed_blocks_up_to(1 << 18)
    try:
        yield
    finally:
        names["safe_open"] = original
        _keep_freed_blocks_up_to(1 << 25)
