"""The `llama` backend's entry point: from a model's settings to a loaded engine."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import ByteSize, model_validator

from backends.artifacts import hub
from backends.artifacts.checkpoint import Checkpoint
from backends.base import ModelInfo, Plan
from backends.engine.generation import GenerationEngine
from backends.engine.runtime import Engine
from backends.errors import LoadError
from backends.llamacpp.convert.cache import fetch_gguf, find_converted
from backends.llamacpp.devices import GPU, Division, gpus_for
from backends.llamacpp.embedders import embedding_engine, packed_weights, pooling_of, with_task
from backends.llamacpp.encoders import mpnet
from backends.llamacpp.heads.finding import HeadFile, find_head
from backends.llamacpp.heads.runtime import RuntimeWithHead
from backends.llamacpp.library import device, kernels, lib
from backends.llamacpp.measuring import shape_of, survey_unconverted
from backends.llamacpp.model import GGUFModel
from backends.llamacpp.projector import KEPT_BYTES, Projector, find_projector, without
from backends.llamacpp.runtime import LlamaRuntime
from backends.llamacpp.sizing import sizing
from backends.planning.memory import Memory
from backends.planning.offer import check_download, offered_memory
from backends.planning.planner import plan
from backends.planning.shape import Shape, bits_of
from backends.planning.survey import Survey, surveyed, with_plan
from backends.spec import ModelSpec

if TYPE_CHECKING:
    from backends.llamacpp.tower import LlamaTower


class Settings(ModelSpec):
    @model_validator(mode="after")
    def _fit_the_gpus(self) -> Self:
        if self.tensor_parallel > 1:
            raise ValueError("`tensor_parallel` is for the torch backend; llama has `tensor_split`")
        if self.only_on_torch:
            raise ValueError(f"{self.only_on_torch} is for safetensors on the torch backend")
        return self


def fetch(spec: ModelSpec, home: Path, *, refresh: bool = False) -> Path:
    """The GGUF file to serve, downloaded and converted as needed, or an MPNet's folder."""
    if folder := mpnet.fetch(spec, home, refresh=refresh):
        return folder
    path = fetch_gguf(spec.parsed_source, home, refresh=refresh)
    find_projector(spec, home, retry=refresh)
    if spec.draft_head is not False and (head := hub.find_head(spec.parsed_source, home)):
        hub.fetch_companion(spec.parsed_source, home, head)
    return path


def load(spec: ModelSpec, home: Path) -> Engine:
    gpus = gpus_for(spec)
    bits = bits_of(spec.parsed_source.quant or "q8_0")
    check_download(spec, home, _memory(spec, gpus), bits)
    if folder := mpnet.fetch(spec, home):
        return mpnet.load(Checkpoint(folder), _memory(spec, []), spec)
    path, projector = fetch_gguf(spec.parsed_source, home), find_projector(spec, home)
    memory = _memory(spec, gpus)
    spec = _with_checkpoint_memory(spec, memory)
    with closing(GGUFModel(path, dry=True)) as dry:
        head = find_head(dry, spec, home, fetch=True)
        chosen = plan(_shapes(dry, spec, projector, head), memory, spec)
        is_packed = not any(chosen.gpu_layers) and packed_weights(dry, spec) is not None
    division = None if is_packed else Division(gpus, chosen, spec)
    with_head = head is not None and head.path == path
    model = GGUFModel(path, dry=is_packed, division=division, with_head=with_head)
    info = with_plan(_describe(model, spec), chosen)
    info = replace(info, device=device() if any(chosen.gpu_layers) else "cpu")
    if info.device == "cpu":
        info = replace(info, speed_note=kernels.note_on(model.tensors))
    if pooling := pooling_of(model, spec):
        return embedding_engine(model, spec, info, pooling)
    sizes = {"cache_tokens": chosen.cache_tokens, "max_running": chosen.max_running}
    spec, tower = spec.model_copy(update=sizes), None
    try:
        tower = _tower(projector.path, model, spec, chosen, gpus) if projector.path else None
    except LoadError as error:
        projector = without(spec, error)
    if head is None:
        runtime = LlamaRuntime(model, spec, chosen.context, tower)
    else:
        is_apart = head.path != path
        weights = GGUFModel(head.path, division=division, with_head=True) if is_apart else model
        runtime = RuntimeWithHead(model, spec, chosen.context, tower, weights)
    info = replace(_seeing(info, projector), cache_bytes_per_token=runtime.bytes_per_token())
    return GenerationEngine(info, runtime, model.tokenizer)


def survey(spec: ModelSpec, path: Path, home: Path) -> Survey:
    """`path` is a GGUF file, or a checkpoint's folder."""
    if path.is_dir() and mpnet.is_served(path, spec):
        return mpnet.survey(Checkpoint(path), _memory(spec, []), spec)
    memory = _memory(spec, gpus_for(spec))
    spec = _with_checkpoint_memory(spec, memory)
    projector = find_projector(spec, home, fetch=False)
    if not (file := find_converted(path, spec.parsed_source, home) if path.is_dir() else path):
        found = survey_unconverted(Checkpoint(path), memory, spec)
        return Survey(_seeing(found.info, projector), found.refusal, found.gpu_room)
    with closing(GGUFModel(file, dry=True)) as dry:
        info = _seeing(_describe(dry, spec), projector)
        head = find_head(dry, spec, home, fetch=False)
        return surveyed(info, _shapes(dry, spec, projector, head), memory, spec)


def _tower(
    path: Path, model: GGUFModel, spec: ModelSpec, chosen: Plan, gpus: list[GPU]
) -> "LlamaTower":
    from backends.llamacpp.tower import LlamaTower

    if model.architecture == "deepseek4":
        raise LoadError("DeepSeek V4 pads each image to its place in the prompt, which is not done")
    # With the output layer, where the plan has counted it.
    used = [gpu.handle for gpu, layers in zip(gpus, chosen.gpu_layers, strict=False) if layers]
    batch_tokens = sizing(model, spec, chosen.context).batch_tokens
    return LlamaTower(path, model, spec, batch_tokens, used[-1] if used else None)


def _seeing(info: ModelInfo, projector: Projector) -> ModelInfo:
    sees = info.task == "generate" and bool(projector.path or projector.is_to_come)
    return replace(info, sees=sees, why_blind=projector.why_not)


def _memory(spec: ModelSpec, gpus: list[GPU]) -> Memory:
    is_unified = any(gpu.is_unified for gpu in gpus)
    return offered_memory(spec, [gpu.free for gpu in gpus], is_unified=is_unified)


def _with_checkpoint_memory(spec: ModelSpec, memory: Memory) -> ModelSpec:
    if spec.checkpoint_memory is not None:
        return spec
    return spec.model_copy(
        update={"checkpoint_memory": ByteSize(memory.host // 16 // memory.copies)}
    )


def _shapes(
    dry: GGUFModel, spec: ModelSpec, projector: Projector, head: HeadFile | None
) -> Callable[[int | None], Shape]:
    _check_servable(dry)
    if pooling := pooling_of(dry, spec):
        return partial(shape_of, dry, spec, pooling)
    size = projector.device_bytes

    def with_parts(max_running: int | None) -> Shape:
        shape = shape_of(dry, spec, None, max_running)
        if size:
            overhead = replace(shape.overhead, fixed=shape.overhead.fixed + KEPT_BYTES)
            shape = replace(shape, output_weights=shape.output_weights + size, overhead=overhead)
        return head.added_to(shape) if head else shape

    return with_parts


def _check_servable(model: GGUFModel) -> None:
    kinds = {
        "an encoder-decoder model": lib.llama_model_has_encoder(model.handle)
        and lib.llama_model_has_decoder(model.handle),
        "a diffusion model": lib.llama_model_is_diffusion(model.handle),
    }
    for kind, applies in kinds.items():
        if applies:
            raise LoadError(f"{model.path} is {kind}, which is not served")


def _describe(model: GGUFModel, spec: ModelSpec) -> ModelInfo:
    """The plan gives its limits."""
    info = ModelInfo(
        task="generate",
        backend="llama",
        architecture=model.architecture,
        parameters=lib.llama_model_n_params(model.handle),
        size_bytes=lib.llama_model_size(model.handle),
        quantization=model.quantization,
        device="cpu",
        context=0,
        max_running=0,
        vocabulary=model.tokenizer.vocabulary,
        chat_template=model.metadata("tokenizer.chat_template"),
        tool_template=model.metadata("tokenizer.chat_template.tool_use"),
        sampling_defaults=model.conventions.sampling_defaults,
        tensors=model.tensors,
    )
    return with_task(info, model, pooling_of(model, spec))
