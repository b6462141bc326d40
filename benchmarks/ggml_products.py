"""Matrix products through ggml's own graph, with the weights stored as a model's would be."""

from contextlib import ExitStack
from ctypes import c_char_p, c_int64, c_size_t, c_void_p
from functools import partial
from itertools import cycle, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.llamacpp.amx import extra_buffer_types
from backends.llamacpp.kernels.calling import ContextMemory, call_ggml
from backends.llamacpp.library import function, lib

_FLOAT32, _INT32 = 0, 26
_CONTEXT_BYTES = 2**22
_call = partial(call_ggml, lib._lib)


def buffer_types() -> dict[str, c_void_p]:
    """By name, in the order in which libllama tries them. The last, "CPU", repacks nothing."""
    name_of = function("ggml_backend_buft_name", c_char_p, c_void_p)
    extra = map(c_void_p, takewhile(bool, extra_buffer_types(lib._lib)))
    return {name_of(each).decode(): each for each in (*extra, _call("backend_cpu_buffer_type"))}


class Products(ExitStack):
    """Copies of one matrix, or of a stack of experts, which take turns with the same inputs."""

    def __init__(
        self, weights: NDArray[np.uint8], kind: int, width: int, buffer_type: str, copies: int = 1
    ) -> None:
        """The last dimension of `weights` is the bytes of a row."""
        super().__init__()
        stored, self._rows = self._context(), weights.shape[-2]
        self._weights = [_tensor(stored, kind, (*weights.shape[:-1], width)) for _ in range(copies)]
        self._allocate(stored, buffer_types()[buffer_type])
        for tensor in self._weights:
            _call("backend_tensor_set", tensor, *_contents(weights))
        self._backend = _call("backend_cpu_init")
        self.callback(_call, "backend_free", self._backend)

    def prepare(
        self, inputs: NDArray[np.float32], experts: NDArray[np.int32] | None = None
    ) -> None:
        """With `experts` for each token, it has one row of `inputs`, or one for each expert."""
        working = self._context()
        given = [(inputs, _FLOAT32), *([] if experts is None else [(experts, _INT32)])]
        tensors = [_tensor(working, kind, array.shape) for array, kind in given]
        operation, graphs = "mul_mat" if experts is None else "mul_mat_id", []
        for weights in self._weights:
            graph = _call("new_graph_custom", working, c_size_t(8), False)
            product = _call(operation, working, weights, *tensors)
            _call("build_forward_expand", graph, product)
            graphs.append((graph, product))
        self._graphs = cycle(graphs)
        # Pages that are first touched in a product would be part of its time.
        _call("backend_buffer_clear", self._allocate(working, buffer_types()["CPU"]), 0)
        for tensor, (array, _) in zip(tensors, given, strict=True):
            _call("backend_tensor_set", tensor, *_contents(array))
        self._shape = (*(inputs.shape[:-1] if experts is None else experts.shape), self._rows)

    def compute(self, threads: int) -> None:
        """With the copy whose turn it is."""
        graph, self._product = next(self._graphs)
        _call("backend_cpu_set_n_threads", self._backend, threads)
        _call("backend_graph_compute", self._backend, graph)

    def result(self) -> NDArray[np.float32]:
        result = np.empty(self._shape, np.float32)
        _call("backend_tensor_get", self._product, *_contents(result))
        return result

    def _context(self) -> c_void_p:
        context = _call("init", ContextMemory(_CONTEXT_BYTES, None, True))
        self.callback(_call, "free", context)
        return context

    def _allocate(self, context: c_void_p, buffer_type: c_void_p) -> c_void_p:
        buffer = _call("backend_alloc_ctx_tensors_from_buft", context, buffer_type)
        self.callback(_call, "backend_buffer_free", buffer)
        return buffer


def _tensor(context: c_void_p, kind: int, shape: tuple[int, ...]) -> c_void_p:
    return _call("new_tensor", context, int(kind), len(shape), (c_int64 * len(shape))(*shape[::-1]))


def _contents(array: NDArray[Any]) -> tuple[c_void_p, c_size_t, c_size_t]:
    return c_void_p(array.ctypes.data), c_size_t(0), c_size_t(array.nbytes)
