"""The `llama` backend's entry point: from a model's settings to a loaded engine."""

from dataclasses import replace
from pathlib import Path
from typing import Self

from pydantic import model_validator

from backends.artifacts.hub import locate
from backends.base import ModelInfo, Task
from backends.engine.embedding import EmbeddingEngine
from backends.engine.generation import GenerationEngine
from backends.engine.runtime import Engine
from backends.errors import LoadError
from backends.llamacpp.convert.cache import converted
from backends.llamacpp.keys import POOLING_TYPES
from backends.llamacpp.library import device, lib
from backends.llamacpp.model import GGUFModel
from backends.llamacpp.runtime import LlamaEncoder, LlamaRuntime
from backends.spec import ModelSpec


class Settings(ModelSpec):
    @model_validator(mode="after")
    def _fit_the_gpus(self) -> Self:
        if self.tensor_parallel > 1:
            raise ValueError("`tensor_parallel` is for the torch backend; llama has `tensor_split`")
        return self


def fetch(spec: ModelSpec, home: Path, *, refresh: bool = False) -> Path:
    """The GGUF file to serve, downloaded and converted as needed."""
    source = spec.parsed_source
    path = locate(source, home, refresh=refresh)
    return converted(path, source, home) if path.is_dir() else path


def load(spec: ModelSpec, home: Path) -> Engine:
    model = GGUFModel(fetch(spec, home), gpu_layers=spec.gpu_layers, spec=spec)
    _check_servable(model)
    trained = lib.llama_model_n_ctx_train(model.handle)
    context = spec.context_for(trained, model.conventions.max_input_tokens)
    if (pooling := _pooling(model)) == "rank":
        encoder = LlamaEncoder(model, spec, context, pooling)
        info = _describe(model, spec, "rerank", context, encoder.batch_inputs)
        squash = model.conventions.squash
        return EmbeddingEngine(info, encoder, model.tokenizer, normalize=False, squash=squash)
    if pooling := spec.pooling or pooling:
        encoder = LlamaEncoder(model, spec, context, pooling)
        info = _describe(model, spec, "embed", context, encoder.batch_inputs, encoder.dimensions)
        return EmbeddingEngine(
            info, encoder, model.tokenizer, normalize=model.conventions.normalize
        )
    runtime = LlamaRuntime(model, spec, context)
    info = _describe(model, spec, "generate", context, runtime.max_running)
    token_bytes = runtime.bytes_per_token()
    on_device = info.memory_bytes and info.memory_bytes + token_bytes * runtime.capacity
    info = replace(info, cache_bytes_per_token=token_bytes, memory_bytes=on_device)
    return GenerationEngine(info, runtime, model.tokenizer)


def _check_servable(model: GGUFModel) -> None:
    kinds = {
        "an encoder-decoder model": lib.llama_model_has_encoder(model.handle)
        and lib.llama_model_has_decoder(model.handle),
        "a diffusion model": lib.llama_model_is_diffusion(model.handle),
        "a reranker built on a causal model": _pooling(model) == "rank"
        and model.hyperparameter("attention.causal") != "false",
    }
    for kind, applies in kinds.items():
        if applies:
            raise LoadError(f"{model.path} is {kind}, which is not served")


def _pooling(model: GGUFModel) -> str | None:
    # llama.cpp's own converter marks BERT rerankers only by their head.
    has_head = any(tensor.name in ("cls.weight", "cls.output.weight") for tensor in model.tensors)
    if has_head and lib.llama_model_n_cls_out(model.handle) == 1:
        return "rank"
    names = {str(number): name for name, number in POOLING_TYPES.items()}
    bidirectional = model.hyperparameter("attention.causal") == "false"
    is_encoder = bidirectional or lib.llama_model_has_encoder(model.handle)
    return names.get(model.hyperparameter("pooling_type") or "", "mean" if is_encoder else None)


def _describe(
    model: GGUFModel,
    spec: ModelSpec,
    task: Task,
    context: int,
    max_running: int,
    dimensions: int | None = None,
) -> ModelInfo:
    place, size = device() if spec.gpu_layers else "cpu", lib.llama_model_size(model.handle)
    return ModelInfo(
        task=task,
        backend="llama",
        architecture=model.architecture,
        parameters=lib.llama_model_n_params(model.handle),
        size_bytes=size,
        quantization=model.quantization,
        device=place,
        context=context,
        max_running=max_running,
        vocabulary=model.tokenizer.vocabulary,
        chat_template=model.metadata("tokenizer.chat_template"),
        tool_template=model.metadata("tokenizer.chat_template.tool_use"),
        sampling_defaults=model.conventions.sampling_defaults,
        dimensions=dimensions,
        memory_bytes=0 if place == "cpu" else size,
        tensors=model.tensors,
    )
