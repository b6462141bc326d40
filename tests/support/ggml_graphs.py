"""Small graphs of ggml's operations over numpy arrays, to run with our kernels and without."""

from ctypes import Structure, c_bool, c_char, c_float, c_int64, c_size_t, c_void_p, memmove

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants

from backends.llamacpp.library import kernels, lib

_TYPES = {"float32": Type.F32, "float16": Type.F16, "int32": Type.I32}


class _Memory(Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("is_metadata_only", c_bool))


def call(name, *arguments):
    """`ggml_NAME`. Python's integers are passed in 64 bits, and its floats in 32."""
    function = lib._lib[f"ggml_{name}"]
    function.restype = c_void_p
    plain = {int: c_int64, float: c_float}
    return c_void_p(function(*(plain.get(type(a), lambda a: a)(a) for a in arguments)))


class Graph:
    def __init__(self, megabytes=64):
        # Filled with NaN, so that a result which is not written shows.
        self._memory = np.full(megabytes << 17, -1, np.int64)
        self.context = call("init", _Memory(megabytes << 20, self._memory.ctypes.data, False))

    def __call__(self, operation, *arguments):
        return call(operation, self.context, *arguments)

    def tensor(self, array, kind=None):
        """ggml lists a shape from the last axis to the first."""
        shape = [*array.shape[::-1], 1, 1, 1][:4]
        data = np.ascontiguousarray(quants.quantize(array, kind) if kind else array)
        tensor = self("new_tensor_4d", int(kind or _TYPES[array.dtype.name]), *shape)
        memmove(call("get_data", tensor), data.ctypes.data, data.nbytes)
        return tensor

    def runner(self, node, threads):
        """A function that computes `node`, and returns a view of its floats."""
        graph = self("new_graph")
        call("build_forward_expand", graph, node)
        size = call("nbytes", node).value
        result = np.frombuffer((c_char * size).from_address(call("get_data", node).value), "f4")

        def run():
            backend = call("backend_cpu_init")
            call("backend_cpu_set_n_threads", backend, threads)
            call("backend_graph_compute", backend, graph)
            call("backend_free", backend)
            return result

        return run


def with_each(run, kernel):
    """What `run` gives with ggml's kernels, and then with ours for each set of instructions."""
    with kernels.limited_to("off"):
        yield "off", run().copy()
    for instructions in kernels.usable:
        before = kernels.calls()
        with kernels.limited_to(instructions):
            result = run()
        used = [used for name, used in kernels.calls() - before if name == kernel]
        assert used, f"{kernel} did not run"
        yield used[0], result.copy()
        result[:] = np.nan
