"""Loads libllama once, and keeps its log off the terminal but at hand for error messages."""

import ctypes
import logging
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from backends.errors import LoadError
from backends.llamacpp import amx
from backends.llamacpp.kernels import Kernels
from backends.llamacpp.kernels.building import CHECKED_RELEASES
from backends.llamacpp.lazy_cache import clear_lazily

kernels = Kernels()

try:
    import llama_cpp
except (ImportError, OSError, RuntimeError) as error:
    raise LoadError(
        f"llama-cpp-python cannot be loaded ({error}); `hearthgate doctor` says how to get it"
    ) from error

lib = llama_cpp.llama_cpp
log = logging.getLogger(__name__)

_ERROR_LEVEL = 4
_errors: deque[str] = deque(maxlen=16)
_listeners: list[list[str]] = []


def _on_log(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace").strip()
    log.debug("%s", line)
    if level == _ERROR_LEVEL:
        _errors.append(line)
    for lines in _listeners:
        lines.append(line)


@contextmanager
def logged() -> Iterator[list[str]]:
    """The lines that libllama logs meanwhile."""
    lines: list[str] = []
    _listeners.append(lines)
    try:
        yield lines
    finally:
        _listeners.pop()


def function(name: str, result: Any, *arguments: Any) -> Any:
    """One of ggml's, which llama-cpp-python does not declare."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, lib._lib))


def take_error() -> str:
    """The first error logged since the last call. Those after it only say that it failed."""
    first = _errors[0] if _errors else "libllama gave no reason"
    _errors.clear()
    function, _, cause = first.partition(": ")
    return cause if function.isidentifier() else first


def device() -> str:
    """The accelerator that this build can use on this machine, or "cpu"."""
    if not lib.llama_supports_gpu_offload():
        return "cpu"
    # The summary reads "CUDA : ARCHS = 890 | CPU : AVX2 = 1 | ".
    name = system_info().split(" : ")[0].strip().lower()
    return {"mtl": "metal", "cpu": "gpu"}.get(name, name)


def system_info() -> str:
    return str(lib.llama_print_system_info().decode())


log_callback = lib.llama_log_callback(_on_log)
lib.llama_log_set(log_callback, ctypes.c_void_p(0))
kernels.fall_back_on(lib._lib)
lib.llama_backend_init()
if "AMX_INT8 = 1" in system_info():
    amx.avoid_if_unsafe(lib._lib, lib._base_path, is_shared="amx" in kernels.usable)
if llama_cpp.__version__ in CHECKED_RELEASES and "LLAMA_CPP_LIB_PATH" not in os.environ:
    _allocator = clear_lazily(lib._lib)
