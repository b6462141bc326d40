"""A GGUF model's shape, for the planner.

Each architecture has its own rules for its cache, so libllama is asked: it sets up a context for
a dry model without allocating it, and logs the size of each buffer.
"""

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from backends.artifacts.checkpoint import Checkpoint
from backends.llamacpp.context import Context
from backends.llamacpp.convert.formats import choose_format
from backends.llamacpp.devices import EXPERTS
from backends.llamacpp.library import lib, logged
from backends.llamacpp.model import GGUFModel
from backends.llamacpp.sizing import encoder_settings, sizing
from backends.planning import configs
from backends.planning.memory import Memory
from backends.planning.shape import LEAST_CONTEXT, Buffer, Layer, Shape, bits_of, usual_cache
from backends.planning.survey import Survey, surveyed
from backends.spec import ModelSpec

# Measured: the worker before it has a model, and what each token of a vocabulary adds.
_PROCESS_BYTES, _VOCABULARY_BYTES = 75e6, 600
# libllama's record of each cell: its position, and the sequences that share it.
_CELL_BYTES = 150
# Those records are real even for a dry model, so a larger cache is extrapolated.
_LARGEST_TRIAL = 2**21
# libllama reads a larger table of per-layer embeddings from the disk as it needs rows.
_LARGEST_RESIDENT_TABLE = 4 * 2**30
_LAYER = re.compile(r"layer +(\d+): dev = ")
_CACHE = re.compile(r": size = +([\d.]+) MiB \( *\d+ cells")
_BUFFER = re.compile(r"(compute|output) buffer size = +([\d.]+) MiB")
# DeepSeek V4's compressor, which has two float32 tensors of this shape in each layer.
_COMPRESSOR = re.compile(r"state = (\d+) x (\d+), streams = (\d+)")


@dataclass
class _Trial:
    tokens: int
    # Each buffer's layers, and its bytes.
    caches: list[tuple[list[int], float]] = field(default_factory=list)
    compute: float = 0
    output: float = 0


def shape_of(
    model: GGUFModel, spec: ModelSpec, pooling: str | None, max_running: int | None
) -> Shape:
    """`model` is dry, and has a `pooling` unless it generates."""
    trained, intended = (
        lib.llama_model_n_ctx_train(model.handle),
        model.conventions.max_input_tokens,
    )
    tokens = longest = spec.longest_context(trained, intended)
    if pooling:
        max_running, checkpoints = encoder_settings(model, spec, longest, pooling)["n_seq_max"], 0
    else:
        tokens = spec.cache_tokens or usual_cache(longest)
        spec = spec.model_copy(update={"cache_tokens": tokens, "max_running": max_running})
        size = sizing(model, spec, longest)
        max_running, checkpoints = size.max_running, size.checkpoint_bytes

    def settings(tokens: int) -> dict[str, Any]:
        if pooling:
            return encoder_settings(model, spec, tokens, pooling)
        chosen = spec.model_copy(update={"cache_tokens": tokens, "max_running": max_running})
        return sizing(model, chosen, tokens).settings

    small = large = _try(model, spec, settings, min(tokens, LEAST_CONTEXT))
    if tokens > small.tokens:
        large = _try(model, spec, settings, min(tokens, _LARGEST_TRIAL))
    weights = _weights(model)
    process = _PROCESS_BYTES + _VOCABULARY_BYTES * model.vocab_size + large.output + checkpoints
    return Shape(
        trained_context=trained,
        intended_context=intended,
        layers=_layers(model, weights, small, large),
        input_weights=weights["input"],
        output_weights=weights["output"],
        tied_weights=weights["tied"],
        scratch=Buffer(small.compute, max(0, large.compute - small.compute) / large.tokens),
        overhead=Buffer(process, _CELL_BYTES if large.caches else 0),
        parameters=lib.llama_model_n_params(model.handle),
        max_running=max_running,
        generates=not pooling,
    )


def survey_unconverted(checkpoint: Checkpoint, memory: Memory, spec: ModelSpec) -> Survey:
    """From the config, and so on the safe side: windowed and latent layers count as full ones."""
    info, quant = (
        configs.describe(checkpoint, spec, "llama"),
        choose_format(checkpoint, spec.parsed_source.quant),
    )
    shape = configs.shape_of(
        checkpoint, spec, bits_of(quant) / 8, 2, generates=info.task == "generate"
    )
    shape = replace(
        shape, overhead=Buffer(_PROCESS_BYTES + _VOCABULARY_BYTES * info.vocabulary.size)
    )
    info = replace(
        info, parameters=shape.parameters, size_bytes=shape.weights, quantization=quant.upper()
    )
    return surveyed(info, lambda _: shape, memory, spec)


def _try(
    model: GGUFModel, spec: ModelSpec, settings: Callable[[int], dict[str, Any]], tokens: int
) -> _Trial:
    with logged() as lines:
        context = Context(model, spec, **settings(tokens))
    trial, layers = _Trial(lib.llama_n_ctx(context.handle)), []
    context.close()
    for line in lines:
        if layer := _LAYER.search(line):
            layers.append(int(layer[1]))
        elif buffer := _BUFFER.search(line):
            setattr(trial, buffer[1], float(buffer[2]) * 2**20)
        elif cache := _CACHE.search(line):
            trial.caches.append((layers, float(cache[1]) * 2**20))
            layers = []
        elif state := _COMPRESSOR.search(line):
            trial.caches.append((layers, 8 * len(layers) * math.prod(map(int, state.groups()))))
            layers = []
    return trial


def _layers(
    model: GGUFModel, weights: Counter[object], small: _Trial, large: _Trial
) -> tuple[Layer, ...]:
    count = lib.llama_model_n_layer(model.handle)
    # Layers that predict further tokens are not loaded, but libllama counts them in dividing.
    caches: list[list[Buffer]] = [
        [] for _ in range(count + lib.llama_model_n_layer_nextn(model.handle))
    ]
    for (layers, least), (_, most) in zip(small.caches, large.caches, strict=True):
        if most == least:
            buffer = Buffer(fixed=most)
        elif most / large.tokens > 0.98 * least / small.tokens:
            buffer = Buffer(per_token=most / large.tokens)
        else:
            buffer = Buffer(per_token=least / small.tokens, most=most)
        for layer in layers:
            caches[layer].append(buffer.scaled(1 / len(layers)))
    return tuple(
        Layer(weights[at, False], weights[at, True], tuple(own)) if at < count else Layer(0)
        for at, own in enumerate(caches)
    )


def _weights(model: GGUFModel) -> Counter[object]:
    """Bytes by "input", "output" and "tied", and by a layer's number and whether of experts."""
    sizes: Counter[object] = Counter()
    for tensor in model.tensors:
        name, size = tensor.name, tensor.size_bytes
        if block := re.match(r"blk\.(\d+)", name):
            sizes[int(block[1]), bool(re.search(EXPERTS, name))] += size
        elif name != "per_layer_token_embd.weight" or size <= _LARGEST_RESIDENT_TABLE:
            sizes["input" if "_embd." in name else "output"] += size
    by_name = {tensor.name: tensor.size_bytes for tensor in model.tensors}
    sizes["tied"] = 0 if "output.weight" in by_name else by_name.get("token_embd.weight", 0)
    return sizes
