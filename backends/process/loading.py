"""In a worker: loads a model with its draft model, warms them, and measures them."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from backends.artifacts.sources import split_parts
from backends.base import Embed, Generate
from backends.engine.drafts.head import DraftHead
from backends.engine.drafts.model import DraftModel, shared_vocabulary
from backends.engine.generation import GenerationEngine
from backends.engine.runtime import Engine
from backends.errors import BackendError, LoadError
from backends.registry import loader_named
from backends.spec import ModelSpec


def import_ahead(backend: str) -> None:
    """`auto` mostly chooses llama. What fails here fails again, and is reported, at the load."""
    for name in (backend, "llama") if backend == "auto" else (backend,):
        with suppress(Exception):
            loader_named(name)


def load_engines(spec: ModelSpec, home: Path) -> list[Engine]:
    """The one that serves, then its draft model's, if it has one."""
    engine = loader_named(spec.backend).load(spec, home)
    _warm(engine)
    engines = [engine]
    if isinstance(engine, GenerationEngine) and _takes_back(engine):
        engine.speculator.most, engine.speculator.looks_up = spec.draft_tokens, spec.lookup
        if spec.draft:
            engines.append(_add_draft_model(engine, spec.draft, home))
        elif head := getattr(engine.runtime, "head", None):
            engine.speculator.model = DraftHead(head)
    elif spec.draft:
        raise LoadError("`draft_model` is for models that generate and can take tokens back")
    processes = [psutil.Process(), *psutil.Process().children()]
    memory = sum(each.memory_info().rss for each in processes)
    # A plan also counts the pages that a full cache will touch.
    memory = max(memory, sum(each.info.plan.host_bytes for each in engines if each.info.plan))
    memory += sum(each.info.memory_bytes for each in engines)
    on_gpus = sum(each.info.gpu_bytes for each in engines)
    engine.info = replace(engine.info, memory_bytes=memory, gpu_bytes=on_gpus)
    return engines


def fetched_bytes(spec: ModelSpec, home: Path) -> int:
    path = loader_named(spec.backend).fetch(spec, home)
    files = [*path.glob("*.safetensors")] or [*path.glob("*.bin")]
    if path.is_file():
        files = [path.with_name(name) for name in split_parts(path.name)]
    own = sum(file.stat().st_size for file in files)
    return own + (fetched_bytes(spec.draft, home) if spec.draft else 0)


def _add_draft_model(engine: GenerationEngine, spec: ModelSpec, home: Path) -> Engine:
    backend = engine.info.backend if spec.backend == "auto" else spec.backend
    try:
        small = loader_named(backend).load(spec, home)
    except LoadError as error:
        raise LoadError(f"its `draft_model`: {error}") from error
    if not (isinstance(small, GenerationEngine) and _takes_back(small)):
        raise LoadError("its `draft_model` must generate, and be able to take tokens back")
    vocabulary = shared_vocabulary(engine.tokenizer, small.tokenizer)
    _warm(small)
    while small.scheduler.cache.evict():
        pass
    controls = small.tokenizer.hidden_tokens
    engine.speculator.model = DraftModel(small.runtime, small.info.context, vocabulary, controls)
    return small


def _takes_back(engine: GenerationEngine) -> bool:
    return engine.runtime.rewinds or engine.scheduler.cache.checkpoints.budget > 0


def _warm(engine: Engine) -> None:
    """Touch the weights now, and find a model that cannot run before a user does."""
    if engine.tokenizer is None:
        # Only its backend knows what it could be given.
        return
    tokens = engine.tokenizer.encode("Warm up.", True)[: engine.info.context // 2]
    generates = "generate" in engine.info.capabilities
    engine.add(0, Generate([tokens], max_tokens=2) if generates else Embed([tokens]), 0.0)
    while engine.busy:
        for event in engine.step():
            if event.error:
                raise BackendError(event.error)
