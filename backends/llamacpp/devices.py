"""The GPUs that libllama can use, and how a model is divided among them."""

import ctypes
import logging
import platform
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from typing import Any, NamedTuple

from backends.base import Plan
from backends.errors import LoadError
from backends.llamacpp.library import function, lib
from backends.spec import ModelSpec

log = logging.getLogger(__name__)

EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps\."
_GPU, _INTEGRATED_GPU = 1, 2


class _Properties(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("description", c_char_p)),
        *(("free", c_size_t), ("total", c_size_t), ("type", c_int), ("bus_id", c_char_p)),
        # Flags that are not read here, with room for more.
        ("abilities", ctypes.c_bool * 64),
    )


_count = function("ggml_backend_dev_count", c_size_t)
_device = function("ggml_backend_dev_get", c_void_p, c_size_t)
_describe = function("ggml_backend_dev_get_props", None, c_void_p, ctypes.POINTER(_Properties))
_backend_of = function("ggml_backend_dev_backend_reg", c_void_p, c_void_p)
_extension = function("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
_main_memory = function("ggml_backend_cpu_buffer_type", c_void_p)


class _Override(ctypes.Structure):
    _fields_ = (("pattern", c_char_p), ("buffer_type", c_void_p))


class GPU(NamedTuple):
    handle: int
    name: str
    free: int
    is_unified: bool
    splits_rows: bool


class Division(NamedTuple):
    gpus: list[GPU]
    plan: Plan
    spec: ModelSpec

    def apply(self, params: Any) -> object:
        """To `llama_model_params`. The result must outlive the model, which points to it."""
        params.n_gpu_layers = sum(self.plan.gpu_layers)
        params.split_mode = getattr(lib, f"LLAMA_SPLIT_MODE_{self._split_mode().upper()}")
        # With `split_mode = "none"`, the list below holds only the main GPU.
        params.main_gpu = self.spec.main_gpu if len(self.gpus) != 1 else 0
        # Naming the GPUs keeps libllama from choosing others than were planned for.
        devices = (c_void_p * (len(self.gpus) + 1))(*(gpu.handle for gpu in self.gpus))
        params.devices = ctypes.addressof(devices)
        counts = self.plan.gpu_layers or self.spec.tensor_split
        params.tensor_split = shares = (ctypes.c_float * lib.llama_max_devices())(*counts)
        patterns = [rf"^blk\.{at}{EXPERTS}".encode() for at in range(self.plan.cpu_experts)]
        rules = [_Override(pattern, _main_memory()) for pattern in patterns]
        overrides = (_Override * (len(rules) + 1))(*rules)
        params.tensor_buft_overrides = ctypes.addressof(overrides)
        return devices, shares, overrides

    def _split_mode(self) -> str:
        unable = [gpu.name for gpu in self.gpus if not gpu.splits_rows]
        if self.spec.split_mode != "row" or not unable:
            return self.spec.split_mode
        log.warning(
            '`split_mode = "row"` is taken as "layer": llama.cpp cannot split rows on %s', unable[0]
        )
        return "layer"


def gpus_for(spec: ModelSpec) -> list[GPU]:
    if len(spec.tensor_split) > (most := lib.llama_max_devices()):
        raise LoadError(f"`tensor_split` can have at most {most} shares")
    gpus = find_gpus() if spec.gpu_layers else []
    if spec.split_mode != "none" or not gpus:
        return gpus
    if spec.main_gpu >= len(gpus):
        raise LoadError(f"`main_gpu` is {spec.main_gpu}, but the last GPU is {len(gpus) - 1}")
    return [gpus[spec.main_gpu]]


def find_gpus() -> list[GPU]:
    """Integrated ones count only where there is no other, and a card that two drivers see, once."""
    found: dict[int, dict[object, GPU]] = {_GPU: {}, _INTEGRATED_GPU: {}}
    is_apple_silicon = (platform.system(), platform.machine()) == ("Darwin", "arm64")
    for handle in map(_device, range(_count())):
        _describe(handle, about := _Properties())
        if about.type in found:
            is_unified = is_apple_silicon or about.type == _INTEGRATED_GPU
            rows = _extension(_backend_of(handle), b"ggml_backend_split_buffer_type")
            gpu = GPU(handle, about.name.decode(), about.free, is_unified, bool(rows))
            found[about.type].setdefault(about.bus_id or handle, gpu)
    return list((found[_GPU] or found[_INTEGRATED_GPU]).values())
