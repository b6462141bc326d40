"""What the torch backend tells the planner. It imports no torch, so a survey is quick."""

import platform
from dataclasses import replace
from functools import partial
from pathlib import Path

from backends.artifacts.checkpoint import Checkpoint
from backends.planning import configs
from backends.planning.offer import offered_memory
from backends.planning.shape import Buffer, Shape
from backends.planning.survey import Survey, surveyed
from backends.pytorch.footprint import Footprint, wanted_cache
from backends.pytorch.quantized.grouping import measure
from backends.pytorch.quantized.schemes import label_of, scheme_of, settings_of
from backends.pytorch.seeing import with_sight
from backends.spec import ModelSpec
from backends.system.hardware import free_cuda_memory

# torch and transformers before there is a model, as measured, and a guess at CUDA's libraries.
_PROCESS_BYTES, _CUDA_BYTES = 450e6, 1e9
_NAMES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


def shape_of(
    checkpoint: Checkpoint, spec: ModelSpec, width: int, *, on_cuda: bool, generates: bool
) -> Shape:
    """`width` is the size of the model's `dtype`."""
    max_running = spec.max_running or (256 if on_cuda and generates else 64)
    shape = configs.shape_of(checkpoint, spec, width, width, generates=generates)
    shape = _as_quantized(shape, checkpoint, spec, width)
    return replace(
        shape,
        # Triton's attention reads the pool in place.
        scratch=Buffer(4 * shape.scratch.fixed) if on_cuda and generates else shape.scratch,
        overhead=Buffer(_PROCESS_BYTES + _CUDA_BYTES * on_cuda),
        max_running=max_running,
        is_divisible=False,
        wanted_cache=partial(wanted_cache, max_running=max_running, on_cuda=on_cuda),
    )


def _as_quantized(shape: Shape, checkpoint: Checkpoint, spec: ModelSpec, width: int) -> Shape:
    scheme, rounding = scheme_of(settings_of(checkpoint.config)), spec.parsed_source.quant
    if not (scheme or rounding):
        return shape
    headers = configs.tensor_headers(checkpoint.folder)
    parameters, size = measure(headers, width, scheme, rounding)
    layers = tuple(replace(layer, weights=size // len(shape.layers)) for layer in shape.layers)
    return replace(shape, layers=layers, parameters=parameters)


def survey(spec: ModelSpec, folder: Path) -> Survey:
    """The device and the dtype are those that `devices.py` is likely to choose."""
    checkpoint = Checkpoint(folder)
    info = with_sight(configs.describe(checkpoint, spec, "torch"), spec, checkpoint)
    kind, _, index = spec.device.partition(":")
    cards = free_cuda_memory() if kind in ("auto", "cuda") else []
    cards = cards[int(index) if index.isdigit() else 0 :][: spec.tensor_parallel]
    dtype = _likely_dtype(spec, checkpoint, bool(cards), info.task == "generate")
    width, generates = 4 if dtype == "float32" else 2, info.task == "generate"
    shape = shape_of(checkpoint, spec, width, on_cuda=bool(cards), generates=generates)
    label = label_of(scheme_of(settings_of(checkpoint.config)), spec.parsed_source.quant)
    info = replace(info, parameters=shape.parameters, size_bytes=shape.weights)
    info = replace(info, quantization=label or _NAMES[dtype])
    memory = offered_memory(spec, [sum(cards)] if cards else [])
    footprint = Footprint(shape, configs.text_config(checkpoint), spec, width, bool(cards))
    return surveyed(info, footprint, memory, spec)


def _likely_dtype(spec: ModelSpec, checkpoint: Checkpoint, on_cuda: bool, generates: bool) -> str:
    stored = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    if spec.dtype != "auto":
        return spec.dtype
    if not generates and stored in (None, "float32"):
        return "float32"
    if on_cuda or (platform.system() == "Darwin" and spec.device != "cpu"):
        return "float16" if stored == "float16" else "bfloat16"
    processor = Path("/proc/cpuinfo")
    is_native = processor.exists() and "avx512_bf16" in processor.read_text()
    return "bfloat16" if is_native and stored == "bfloat16" else "float32"
