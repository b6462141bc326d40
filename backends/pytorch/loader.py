"""The `torch` backend's entry point. It imports torch only to judge or load a model."""

from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import model_validator

from backends.artifacts.checkpoint import Checkpoint
from backends.artifacts.hub import describe, find_local, locate
from backends.errors import LoadError
from backends.planning.offer import check_download, offered_memory
from backends.planning.shape import bits_of
from backends.spec import TORCH_QUANTS, ModelSpec
from backends.system.extras import INSTALL_COMMAND as INSTALL_COMMAND
from backends.system.extras import missing

if TYPE_CHECKING:
    from backends.engine.runtime import Engine

_NOT_SERVED = "which the torch backend does not serve; use the llama backend"


class Settings(ModelSpec):
    @model_validator(mode="after")
    def _names_no_quantisation(self) -> Self:
        if (quant := self.parsed_source.quant) and quant not in TORCH_QUANTS:
            others = f"or set `dtype`, or `quantize` to one of {', '.join(TORCH_QUANTS)}"
            raise ValueError(f"{quant.upper()} is a GGUF format, {_NOT_SERVED}, {others}")
        return self


def is_installed() -> bool:
    return not missing("torch", "transformers")


def check_servable(spec: ModelSpec, folder: Path) -> None:
    """By the config alone."""
    _check_installed()
    from backends.pytorch.screening import check_division, check_layers
    from backends.pytorch.tasks import choose_pooling
    from backends.pytorch.weights import load_config

    config = load_config(spec, folder)
    if not choose_pooling(spec, Checkpoint(folder), config):
        check_division(config, spec.tensor_parallel)
        check_layers(config)


def fetch(spec: ModelSpec, home: Path, *, refresh: bool = False) -> Path:
    source = spec.parsed_source
    if not (folder := describe(source, home, refresh=refresh)):
        raise LoadError(f"{spec.source} is a GGUF model, {_NOT_SERVED}")
    # Importing torch takes seconds, which are well spent only before a download.
    if not find_local(source, home):
        check_servable(spec, folder)
    return locate(source, home, refresh=refresh)


def _check_installed() -> None:
    if not is_installed():
        raise LoadError(f"the torch backend is not installed; {INSTALL_COMMAND}")


def _check_size(spec: ModelSpec, home: Path) -> None:
    """Before the download. A divided model's ranks may be on other machines."""
    from backends.pytorch.devices import choose_device, free_device_bytes

    if spec.tensor_parallel == 1 and not find_local(spec.parsed_source, home):
        free = free_device_bytes(device := choose_device(spec.device))
        memory = offered_memory(
            spec, [] if free is None else [free], is_unified=device.type == "mps"
        )
        bits = bits_of(quant) if (quant := spec.parsed_source.quant) else None
        check_download(spec, home, memory, bits, is_divisible=False)


def load(spec: ModelSpec, home: Path) -> "Engine":
    _check_installed()
    from backends.pytorch.building import build
    from backends.pytorch.devices import is_out_of_memory
    from backends.pytorch.memory import lean_loading

    _check_size(spec, home)
    folder = fetch(spec, home)
    try:
        with lean_loading():
            if spec.tensor_parallel == 1:
                return build(spec, folder)
            from backends.pytorch.sharding import lead

            return lead(spec, folder, home)
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise LoadError(
                "it does not fit in the device's memory; set `quantize`, or serve a quantised GGUF"
            ) from error
        raise
