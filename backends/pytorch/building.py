"""From a model's settings and its folder to an engine."""

import dataclasses
import json
import logging
import math
from pathlib import Path
from typing import Any

import torch
import transformers

from backends.artifacts.checkpoint import Checkpoint
from backends.artifacts.head import read_head
from backends.artifacts.hf_tokenizer import HFTokenizer
from backends.base import ModelInfo, TensorInfo
from backends.engine.embedding import EmbeddingEngine
from backends.engine.generation import GenerationEngine
from backends.engine.runtime import Engine
from backends.errors import LoadError
from backends.planning.offer import offered_memory
from backends.planning.survey import with_plan
from backends.pytorch import preparation
from backends.pytorch.devices import choose_device, choose_dtype, free_device_bytes
from backends.pytorch.encoder import CrossEncoder, TorchEncoder
from backends.pytorch.fitting import shape_of
from backends.pytorch.footprint import Fit, Footprint
from backends.pytorch.linear import reroute_linears
from backends.pytorch.overlap import OverlappingRuntime
from backends.pytorch.packed_encoder import PackedEncoder, can_pack
from backends.pytorch.quantized.layers import quantized_tensors
from backends.pytorch.screening import causal_class
from backends.pytorch.sizing import Costs, choose_limits
from backends.pytorch.tasks import choose_pooling, encoder_class
from backends.pytorch.weights import load_config, load_weights
from backends.spec import ModelSpec
from backends.system.hardware import usable_cores

log = logging.getLogger(__name__)

_DTYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def build(spec: ModelSpec, folder: Path) -> Engine:
    torch.set_num_threads(spec.threads or usable_cores())
    checkpoint, config = Checkpoint(folder), load_config(spec, folder)
    device = choose_device(spec.device)
    pooling = choose_pooling(spec, checkpoint, config)
    if pooling:
        # Vectors are stored and compared for a long time, so they keep the weights' precision.
        stored = torch.float32 if config.dtype in (None, torch.float32) else None
        dtype = (
            stored
            if spec.dtype == "auto" and stored
            else choose_dtype(spec.dtype, device, config.dtype)
        )
        fit = _fit(spec, checkpoint, config, device, dtype, generates=False)
        model = load_weights(spec, folder, encoder_class(config, pooling), device, dtype)
        return _embedder(spec, checkpoint, model, pooling, fit)
    dtype = choose_dtype(spec.dtype, device, config.dtype)
    fit = _fit(spec, checkpoint, config, device, dtype, generates=True)
    model = load_weights(spec, folder, causal_class(config), device, dtype, "eager")
    return _generator(spec, checkpoint, model, fit)


def _fit(
    spec: ModelSpec,
    checkpoint: Checkpoint,
    config: Any,
    device: torch.device,
    dtype: torch.dtype,
    *,
    generates: bool,
) -> Fit | None:
    """None for a divided model, whose ranks must agree and so size their pools in `_limits`."""
    if spec.tensor_parallel > 1:
        return None
    on_cuda, free = device.type == "cuda", free_device_bytes(device)
    shape = shape_of(checkpoint, spec, dtype.itemsize, on_cuda=on_cuda, generates=generates)
    # transformers has filled in what the file leaves to its defaults.
    shape = dataclasses.replace(shape, trained_context=preparation.context_limits(config)[0])
    gpus = [] if free is None else [free]
    footprint = Footprint(shape, config.get_text_config().to_dict(), spec, dtype.itemsize, on_cuda)
    return Fit(footprint, offered_memory(spec, gpus, is_unified=device.type == "mps"), spec)


def _embedder(
    spec: ModelSpec, checkpoint: Checkpoint, model: Any, pooling: str, fit: Fit | None
) -> Engine:
    most, _ = preparation.context_limits(model.config)
    # RoBERTa and MPNet start counting positions after their padding index.
    positions = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if getattr(positions, "padding_idx", None) is not None:
        most -= positions.padding_idx + 1  # type: ignore[union-attr]
    tokenizer, info = _describe(spec, checkpoint, model)
    context = spec.context_for(most, checkpoint.conventions.max_input_tokens)
    if fit:
        info = with_plan(info, fit.last(most, fit.first.context))
        context = info.context
    if pooling == "rank":
        scorer = CrossEncoder(model, checkpoint.second_segment, spec.batch_tokens)
        info = dataclasses.replace(info, task="rerank", context=context)
        squash = checkpoint.conventions.squash
        return EmbeddingEngine(info, scorer, tokenizer, normalize=False, squash=squash)
    kind = PackedEncoder if spec.fast_path and can_pack(model) else TorchEncoder
    encoder = kind(model, pooling, spec.batch_tokens)
    # For large products, oneDNN is ahead only where it has AVX-512, which MKL spares on AMD.
    if spec.fast_path and torch.backends.cpu.get_cpu_capability() == "AVX512":
        reroute_linears(model, lay_out=True)
    head, conventions = read_head(checkpoint), checkpoint.conventions
    dimensions = head.dimensions(encoder.encode([[0]]).shape[1])
    if conventions.reranks:
        info, squash = dataclasses.replace(info, task="rerank", context=context), conventions.squash
        return EmbeddingEngine(info, encoder, tokenizer, normalize=False, squash=squash, head=head)
    info = dataclasses.replace(info, task="embed", context=context, dimensions=dimensions)
    return EmbeddingEngine(info, encoder, tokenizer, normalize=conventions.normalize, head=head)


def _generator(spec: ModelSpec, checkpoint: Checkpoint, model: Any, fit: Fit | None) -> Engine:
    tokenizer, info = _describe(spec, checkpoint, model)
    # Fused layers and captured graphs know nothing of the sums between ranks.
    is_whole = spec.tensor_parallel == 1
    most, exact = preparation.context_limits(model.config)
    layers = preparation.prepare(
        model, spec.longest_context(most, exact), fuse=is_whole and spec.fast_path
    )
    most = min(most, preparation.unannounced_window(model.config, layers) or most)
    longest = spec.longest_context(most, exact)
    costs = Costs.of(model, layers, spec.kv_cache)
    limits = choose_limits(spec, model.device, longest, costs, fit.first if fit else None)
    info = dataclasses.replace(info, memory_bytes=info.memory_bytes + costs.size(limits))
    if fit:
        info = with_plan(info, fit.last(most, limits.cache_tokens))
        limits = dataclasses.replace(limits, context=info.context)
    runtime = OverlappingRuntime(model, layers, limits)
    runtime.cache_format += _cache_format(model, longest)
    if model.device.type == "cuda" and spec.fast_path and limits.context >= 16:
        lengths = preparation.check_lengths(runtime, limits.context)
        preparation.choose_path(runtime, model, *lengths, graphs=is_whole)
        runtime.speed_up()
    megabytes = costs.size(limits) / 1e6
    path = runtime.path + ", overlapped" * runtime.overlaps
    log.info("KV pool: %d tokens, %.0f MB; attention: %s", limits.cache_tokens, megabytes, path)
    info = dataclasses.replace(
        info,
        context=limits.context,
        max_running=limits.max_running,
        cache_bytes_per_token=costs.whole + (0 if limits.window_tokens else costs.windowed),
        gpu_bytes=info.memory_bytes if model.device.type == "cuda" else 0,
    )
    if getattr(model.config, "vision_config", None):
        # Only a model that sees needs Pillow.
        from backends.pytorch.tower import load_tower

        runtime.tower, why_blind = load_tower(spec, checkpoint.folder, model)
        info = dataclasses.replace(info, sees=runtime.tower is not None, why_blind=why_blind)
    return GenerationEngine(info, runtime, tokenizer)


def _cache_format(model: Any, context: int) -> str:
    """Two kinds of RoPE rotate keys by the context that the model is prepared for."""
    rope = str(getattr(model.config.get_text_config(), "rope_parameters", ""))
    follows_context = "dynamic" in rope or "longrope" in rope
    return f" transformers {transformers.__version__} {context if follows_context else ''}"


def _describe(spec: ModelSpec, checkpoint: Checkpoint, model: Any) -> tuple[HFTokenizer, ModelInfo]:
    """The caller fills in the limits."""
    loaded: Any = transformers.AutoTokenizer.from_pretrained(
        checkpoint.folder, trust_remote_code=spec.trust_remote_code
    )
    if not hasattr(loaded, "backend_tokenizer"):
        raise LoadError("its tokenizer has no form that the `tokenizers` library can run")
    named = {
        name: text for name, text in loaded.special_tokens_map.items() if isinstance(text, str)
    }
    conventions = dataclasses.replace(checkpoint.conventions, named_tokens=named)
    size = min(
        model.get_input_embeddings().num_embeddings, model.config.get_text_config().vocab_size
    )
    tokenizer = HFTokenizer(json.loads(loaded.backend_tokenizer.to_str()), size, conventions)
    tensors = [
        TensorInfo(
            name,
            tuple(each.shape),
            _DTYPES.get(each.dtype, str(each.dtype)),
            each.numel() * each.itemsize,
        )
        for name, each in model.named_parameters()
    ]
    quantized = quantized_tensors(model)
    tensors += quantized
    size_bytes = sum(tensor.size_bytes for tensor in tensors)
    held = sum(getattr(each, "_local_tensor", each).nbytes for each in model.parameters())
    held += sum(each.size_bytes for each in quantized)
    if spec.tensor_parallel > 1:
        log.info("each rank holds %d of the %d bytes of weights", held, size_bytes)
    return tokenizer, ModelInfo(
        task="generate",
        backend="torch",
        architecture=model.config.model_type,
        parameters=model.num_parameters() + sum(math.prod(each.shape) for each in quantized),
        size_bytes=size_bytes,
        quantization=getattr(model, "quantization_label", _DTYPES[model.dtype]),
        device=str(model.device),
        context=0,
        max_running=64,
        vocabulary=tokenizer.vocabulary,
        chat_template=checkpoint.chat_template,
        tool_template=checkpoint.chat_templates.get("tool_use"),
        sampling_defaults=conventions.sampling_defaults,
        memory_bytes=0 if model.device.type == "cpu" else held,
        tensors=tensors,
    )
