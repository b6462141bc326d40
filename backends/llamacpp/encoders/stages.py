"""Chains the stages of `kernels/encoder.c` as a graph, so that ggml's threads run them."""

import ctypes
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from backends.llamacpp.library import function, lib

WRITE, ADD, ACTIVATE = range(3)
_ALIGNMENT = 64
_ALL_THREADS = -1


class _Struct(ctypes.Structure):
    """Takes an array for a pointer, and keeps it alive."""

    def __init__(self, *values: Any) -> None:
        self._kept = values
        super().__init__(*map(_plain, values))


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.ctypes.data
    return ctypes.addressof(value) if isinstance(value, _Struct) else value


def _fields(**names: str) -> list[tuple[str, Any]]:
    types = {"pointers": c_void_p, "ints": c_int, "floats": c_float, "sizes": c_size_t}
    return [(name, types[kind]) for kind, text in names.items() for name in text.split()]


class Batch(_Struct):
    _fields_ = _fields(
        pointers="ids positions starts scratch", sizes="scratch_step", ints="tokens texts"
    )


class Lookup(_Struct):
    _fields_ = _fields(pointers="batch words positions output", ints="width type")


class Norm(_Struct):
    _fields_ = _fields(pointers="batch states weights bias", ints="width", floats="epsilon")


class Linear(_Struct):
    _fields_ = _fields(
        pointers="batch input output weights units excess bias", ints="inputs outputs ending bits"
    )


class Attention(_Struct):
    _fields_ = _fields(pointers="batch input output biases", ints="heads size reach")


class _Memory(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


_KERNELS = {Lookup: "look_up", Norm: "normalise", Linear: "multiply", Attention: "attend"}
_init = function("ggml_init", c_void_p, _Memory)
_new_tensor = function("ggml_new_tensor_1d", c_void_p, c_void_p, c_int, c_int64)
_custom = function("ggml_map_custom1", c_void_p, c_void_p, c_void_p, c_void_p, c_int, c_void_p)
_new_graph = function("ggml_new_graph", c_void_p, c_void_p)
_expand = function("ggml_build_forward_expand", None, c_void_p, c_void_p)
_new_backend = function("ggml_backend_cpu_init", c_void_p)
_set_threads = function("ggml_backend_cpu_set_n_threads", None, c_void_p, c_int)
_compute = function("ggml_backend_graph_compute", c_int, c_void_p, c_void_p)


def aligned(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros that start a line of the cache, and take memory only as they are written."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    data = np.zeros(size + _ALIGNMENT, np.uint8)
    return data[-data.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def kernel(name: str, instructions: str, result: Any = None, *arguments: Any) -> Any:
    symbol = f"hearthgate_{name}_{instructions}", ctypes.CDLL(None)
    return ctypes.CFUNCTYPE(result, *arguments)(symbol)


class Chain:
    def __init__(self, stages: list[Any], instructions: str) -> None:
        self._stages = stages
        # The graph's own tables, and a node for each stage.
        self._memory = aligned((2**18 + 1024 * len(stages),), np.uint8)
        context = _init(_Memory(self._memory.nbytes, self._memory.ctypes.data, False))
        node = _new_tensor(context, lib.GGML_TYPE_F32, 1)
        self._graph, self._backend = _new_graph(context), _new_backend()
        for stage in stages:
            run = kernel(_KERNELS[type(stage)], instructions)
            node = _custom(context, node, run, _ALL_THREADS, ctypes.addressof(stage))
            _expand(self._graph, node)

    def run(self, threads: int) -> None:
        _set_threads(self._backend, threads)
        _compute(self._backend, self._graph)
