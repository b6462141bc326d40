"""A transformers checkpoint's shape, from its config and the headers of its weights."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from backends.artifacts.checkpoint import Checkpoint
from backends.artifacts.hf_tokenizer import HFTokenizer
from backends.base import ModelInfo, Task
from backends.errors import LoadError
from backends.planning.layer_kinds import first, layer_kinds
from backends.planning.positions import context_limits
from backends.planning.shape import Buffer, Layer, Shape
from backends.spec import ModelSpec

# The limit of the safetensors format.
_LONGEST_HEADER = 100_000_000
# What a model is loaded without.
_OTHER_PARTS = re.compile(r"(^|\.)mtp[._]")
_FLOATS = ("F64", "F32", "F16", "BF16")
# The torch backend keeps these as they are, and counts them itself.
_UNPACKED_BY_CONVERSION = ("fp8", "gptq", "compressed-tensors")
_INT8_WIDTH = 1 + 2 / 32


def text_config(checkpoint: Checkpoint) -> dict[str, Any]:
    return {**checkpoint.config, **(checkpoint.config.get("text_config") or {})}


def shape_of(
    checkpoint: Checkpoint, spec: ModelSpec, width: float, cache_width: int, *, generates: bool
) -> Shape:
    """`width` is the bytes that a weight will take, and `cache_width` those of a cached number."""
    config = text_config(checkpoint)
    parameters = weights = 0
    for count, packed_bytes in _tensors(checkpoint.folder, config.get("quantization_config") or {}):
        parameters, weights = parameters + count, weights + (packed_bytes or int(count * width))
    cache, kinds = Buffer(per_token=cached_bytes(config, spec, cache_width)), layer_kinds(config)
    attends = [generates and kind not in ("state", "nothing") for kind in kinds]
    layers = tuple(Layer(weights // len(kinds), caches=(cache,) * each) for each in attends)
    trained, exact = context_limits(config)
    return Shape(
        trained_context=trained,
        intended_context=exact if generates else checkpoint.conventions.max_input_tokens,
        layers=layers,
        scratch=_scratch(config, spec, cache_width, cache.per_token, generates),
        parameters=parameters,
        max_running=spec.max_running or 64,
        generates=generates,
    )


def describe(checkpoint: Checkpoint, spec: ModelSpec, backend: str) -> ModelInfo:
    """All but its size and its limits."""
    config = text_config(checkpoint)
    size = config.get("vocab_size", 0)
    tokenizer = HFTokenizer(checkpoint.tokenizer, size, checkpoint.conventions)
    task = task_of(checkpoint, spec)
    dimensions = checkpoint.modules.dimensions or config.get("hidden_size")
    return ModelInfo(
        task=task,
        backend=backend,
        architecture=checkpoint.config.get("model_type", "unknown"),
        parameters=0,
        size_bytes=0,
        quantization="",
        device="",
        context=0,
        max_running=0,
        vocabulary=tokenizer.vocabulary,
        chat_template=checkpoint.chat_template,
        tool_template=checkpoint.chat_templates.get("tool_use"),
        dimensions=dimensions if task == "embed" else None,
    )


def task_of(checkpoint: Checkpoint, spec: ModelSpec) -> Task:
    if checkpoint.is_reranker or checkpoint.conventions.reranks:
        return "rerank"
    names = checkpoint.config.get("architectures") or []
    is_encoder = any("bert" in name.lower() or "MaskedLM" in name for name in names)
    return "embed" if spec.pooling or checkpoint.pooling or is_encoder else "generate"


def cached_bytes(config: dict[str, Any], spec: ModelSpec, cache_width: int) -> float:
    """Of one token's key and value in one layer."""
    full = 2 if spec.kv_cache == "float16" else cache_width
    narrow = {"int8": 2 * _INT8_WIDTH, "mixed": full + _INT8_WIDTH, "fp8": 2}
    return _cached_numbers(config) * narrow.get(spec.kv_cache, 2 * full)


def _cached_numbers(config: dict[str, Any]) -> int:
    """In the key of one token in one layer. The value has as many."""
    heads = first(config, "num_attention_heads", "n_head") or 1
    size = config.get("head_dim") or first(config, "hidden_size", "n_embd") // heads
    if config.get("kv_lora_rank"):
        # transformers caches latent attention's keys as it has expanded them.
        size = first(config, "qk_nope_head_dim") + first(config, "qk_rope_head_dim")
    return int((first(config, "num_key_value_heads") or heads) * size)


def _scratch(
    config: dict[str, Any], spec: ModelSpec, width: int, layer_cache: float, generates: bool
) -> Buffer:
    hidden = first(config, "hidden_size", "n_embd")
    token = width * (8 * hidden + 4 * (first(config, "intermediate_size") or 4 * hidden))
    if not generates:
        return Buffer(per_token=token)
    logits = 64 * 4 * first(config, "vocab_size")
    # Attention gathers one layer's keys and values, and has a mask for each of a step's tokens.
    batch = spec.batch_tokens or 512
    return Buffer(logits + batch * token, layer_cache + batch * width)


def _tensors(folder: Path, quantization: dict[str, Any]) -> Iterator[tuple[int, int]]:
    """Each one's count of numbers, and its bytes if it is quantised and so stays as it is."""
    headers = tensor_headers(folder)
    is_unpacked = quantization.get("quant_method") in _UNPACKED_BY_CONVERSION
    bits = min(map(int, re.findall(r'bits": ([1-8])\b', json.dumps(quantization))), default=8)
    for tensor in headers.values():
        (start, end), count = tensor["data_offsets"], math.prod(tensor["shape"])
        if is_unpacked and tensor["dtype"] != "U8":
            yield count * 32 // bits if tensor["dtype"] == "I32" else count, 0
        else:
            yield count, 0 if tensor["dtype"] in _FLOATS else end - start
    if not headers:
        # A pickle has no header that is safe to read. No number in one takes over four bytes.
        yield sum(file.stat().st_size for file in folder.glob("pytorch_model*.bin")) // 4, 0


def tensor_headers(folder: Path) -> dict[str, Any]:
    """The type, shape and place of each tensor that will be loaded."""
    return {
        name: tensor
        for file in sorted(folder.glob("model*.safetensors"))
        for name, tensor in _header(file).items()
        if name != "__metadata__" and not _OTHER_PARTS.search(name)
    }


def _header(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        length = min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER)
        try:
            return dict(json.loads(file.read(length)))
        except (ValueError, TypeError) as error:
            message = f"the weights in {path.parent} are truncated or damaged ({path.name})"
            raise LoadError(message) from error
