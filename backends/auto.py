"""The `auto` backend: picks a backend for a model, and says why."""

import logging
from collections.abc import Callable
from ctypes.util import find_library
from pathlib import Path
from typing import TypeVar

from backends.artifacts.hub import describe
from backends.engine.runtime import Engine
from backends.errors import LoadError
from backends.llamacpp.convert.official.job import ConverterError
from backends.pytorch.loader import check_servable, is_installed
from backends.registry import Loader, claimant_of, loader_named
from backends.spec import ModelSpec
from backends.system.extras import INSTALL_COMMAND
from backends.system.files import read_json

log = logging.getLogger(__name__)

T = TypeVar("T")


def fetch(spec: ModelSpec, home: Path, *, refresh: bool = False) -> Path:
    return _with_loader(
        spec, home, refresh, lambda loader: loader.fetch(spec, home, refresh=refresh)
    )


def load(spec: ModelSpec, home: Path) -> Engine:
    return _with_loader(spec, home, False, lambda loader: loader.load(spec, home))


def _with_loader(spec: ModelSpec, home: Path, refresh: bool, work: Callable[[Loader], T]) -> T:
    source = spec.parsed_source
    try:
        folder = describe(source, home, refresh=refresh)
    except LoadError:
        # It is neither a checkpoint nor a GGUF, and yet a backend may know its files.
        if not claimant_of(spec, folder := None):
            raise
    if claimant := claimant_of(spec, folder):
        return work(loader_named(claimant))
    name, reason = choose(spec, folder, home, refresh=refresh)
    log.info("%s: using the %s backend, as %s", source.name, name, reason)
    try:
        return work(loader_named(name))
    except ConverterError as error:
        if source.quant:
            raise
        log.warning("%s: trying the torch backend, as %s", source.name, error)
    return work(loader_named("torch"))


def choose(
    spec: ModelSpec, folder: Path | None, home: Path, *, refresh: bool = False
) -> tuple[str, str]:
    """`folder` has a checkpoint's config, and perhaps no weights yet. It is None for a GGUF."""
    if folder is None:
        return "llama", "it is a GGUF file"
    if spec.parsed_source.quant or spec.only_on_torch:
        return "torch" if spec.only_on_torch else "llama", "a quantisation is named"
    if (spec.device, spec.dtype) != ("auto", "auto"):
        return "torch", "`device` or `dtype` is set"
    if spec.tensor_parallel > 1:
        return "torch", "`tensor_parallel` is set"
    if (reason := _reason_for_torch(spec, folder)) and not _torch_obstacle(spec, folder):
        return "torch", reason
    if not (obstacle := _conversion_obstacle(spec, folder, home, refresh)):
        if reason:
            return "llama", "the torch backend cannot serve it"
        return "llama", "torch has no CUDA GPU here" if is_installed() else "torch is not installed"
    # Then it says already what either backend lacks.
    if not is_installed() and INSTALL_COMMAND in obstacle:
        raise LoadError(obstacle)
    if other := _torch_obstacle(spec, folder):
        raise LoadError(other if other == obstacle else f"on llama, {obstacle}. On torch, {other}")
    return "torch", f"it cannot be converted to GGUF ({obstacle.partition('. ')[0]})"


def _reason_for_torch(spec: ModelSpec, folder: Path) -> str | None:
    classes = read_json(folder / "config.json").get("auto_map") or {}
    if spec.trust_remote_code and any(name.startswith("AutoModel") for name in classes):
        return "it has code of its own, which is trusted"
    if spec.peft_adapters and not _takes_peft_on_llama(folder):
        return "it may be given PEFT adapters (`peft_adapters`), which it cannot take on llama"
    return "there is a CUDA GPU" if _torch_has_cuda() else None


def _takes_peft_on_llama(folder: Path) -> bool:
    """Adapters are converted as our own converter lays weights out."""
    from backends.artifacts.checkpoint import Checkpoint
    from backends.llamacpp.convert.architectures import obstacle

    return obstacle(Checkpoint(folder)) is None


def _torch_obstacle(spec: ModelSpec, folder: Path) -> str | None:
    try:
        check_servable(spec, folder)
    except LoadError as error:
        return str(error)
    return None


def _conversion_obstacle(spec: ModelSpec, folder: Path, home: Path, refresh: bool) -> str | None:
    try:
        from backends.llamacpp.convert.cache import check_convertible, earlier_failure
        from backends.llamacpp.encoders import mpnet

        if mpnet.is_served(folder, spec):
            return None
        if not refresh and (cause := earlier_failure(folder, spec.parsed_source, home)):
            return f"the last try failed, and `hearthgate pull` makes another: {cause}"
        check_convertible(folder, spec.parsed_source, home)
    except LoadError as error:
        return str(error)
    return None


def _torch_has_cuda() -> bool:
    # Importing torch costs seconds and hundreds of megabytes, so look for a driver first.
    if not (is_installed() and find_library("cuda")):
        return False
    import torch

    return torch.cuda.is_available()
