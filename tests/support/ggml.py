"""One matrix product through ggml's own graph, with the weights stored as a model's would be."""

from ctypes import CFUNCTYPE, POINTER, Structure, c_bool, c_float, c_int64, c_size_t, c_void_p, cast

import numpy as np

from backends.llamacpp.library import lib

_FLOAT32, _CPU = 0, 0


class _Memory(Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("is_metadata_only", c_bool))


def _call(name, *arguments):
    # Indexing gives a new function object, so the bindings' own keep their types.
    function = lib._lib[f"ggml_{name}"]
    function.restype = c_void_p
    return c_void_p(function(*arguments))


def _repacking():
    device = _call("backend_dev_by_type", _CPU)
    registry = _call("backend_dev_backend_reg", device)
    address = _call("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
    kinds, at = CFUNCTYPE(POINTER(c_void_p), c_void_p)(address.value)(device), 0
    while kinds[at + 1]:
        at += 1
    return c_void_p(kinds[at])


def _contents(array):
    return c_void_p(array.ctypes.data), c_size_t(0), c_size_t(array.nbytes)


def multiply(weights, kind, inputs, threads, repacked):
    stored, working = (_call("init", _Memory(2**25, None, only)) for only in (True, False))
    width = c_int64(inputs.shape[1])
    left = _call("new_tensor_2d", stored, int(kind), width, c_int64(len(weights)))
    place = _repacking() if repacked else _call("backend_cpu_buffer_type")
    buffer = _call("backend_alloc_ctx_tensors_from_buft", stored, place)
    _call("backend_tensor_set", left, *_contents(weights))
    right = _call("new_tensor_2d", working, _FLOAT32, width, c_int64(len(inputs)))
    _values(right, inputs.shape)[:] = inputs
    product, graph = _call("mul_mat", working, left, right), _call("new_graph", working)
    _call("build_forward_expand", graph, product)
    _call("graph_compute_with_ctx", working, graph, threads)
    result = _values(product, (len(inputs), len(weights))).copy()
    _call("backend_buffer_free", buffer)
    for context in (stored, working):
        _call("free", context)
    return result


def _values(tensor, shape):
    return np.ctypeslib.as_array(cast(_call("get_data", tensor), POINTER(c_float)), shape)
