"""The `auto` backend: picks llama.cpp or torch for a model, and says why."""

import logging
from ctypes.util import find_library
from pathlib import Path

from backends.artifacts.hub import locate
from backends.engine.runtime import Engine
from backends.errors import LoadError
from backends.pytorch.loader import INSTALL_COMMAND, is_installed
from backends.registry import Loader, loader_named
from backends.spec import ModelSpec

log = logging.getLogger(__name__)


def fetch(spec: ModelSpec, home: Path, *, refresh: bool = False) -> Path:
    return _loader(spec, home, refresh).fetch(spec, home)


def load(spec: ModelSpec, home: Path) -> Engine:
    return _loader(spec, home, False).load(spec, home)


def _loader(spec: ModelSpec, home: Path, refresh: bool) -> Loader:
    name, reason = choose(spec, locate(spec.parsed_source, home, refresh=refresh))
    log.info("%s: using the %s backend, as %s", spec.parsed_source.name, name, reason)
    return loader_named(name)


def choose(spec: ModelSpec, path: Path) -> tuple[str, str]:
    if not path.is_dir():
        return "llama", "it is a GGUF file"
    if spec.parsed_source.quant:
        return "llama", "a quantisation is named"
    if (spec.device, spec.dtype) != ("auto", "auto"):
        return "torch", "`device` or `dtype` is set"
    if spec.tensor_parallel > 1:
        return "torch", "`tensor_parallel` is set"
    if obstacle := _conversion_obstacle(path):
        if not is_installed():
            raise LoadError(f"{obstacle}. Or install the torch backend: {INSTALL_COMMAND}")
        return "torch", "it cannot be converted to GGUF"
    if _torch_has_cuda():
        return "torch", "there is a CUDA GPU"
    return "llama", "torch has no CUDA GPU here" if is_installed() else "torch is not installed"


def _conversion_obstacle(folder: Path) -> str | None:
    from backends.artifacts.checkpoint import Checkpoint
    from backends.llamacpp.convert.architectures import check_convertible

    try:
        check_convertible(Checkpoint(folder))
    except LoadError as error:
        return str(error)
    return None


def _torch_has_cuda() -> bool:
    # Importing torch costs seconds and hundreds of megabytes, so look for a driver first.
    if not (is_installed() and find_library("cuda")):
        return False
    import torch

    return torch.cuda.is_available()
