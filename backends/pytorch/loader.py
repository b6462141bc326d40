"""The `torch` backend's entry point. It imports torch only to load."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import model_validator

from backends.artifacts.hub import locate
from backends.errors import LoadError
from backends.spec import ModelSpec

if TYPE_CHECKING:
    from backends.engine.runtime import Engine

INSTALL_COMMAND = (
    'in Hearthgate\'s folder run `make install EXTRAS=torch` or `pip install ".[torch]"`'
)
_NOT_SERVED = "which the torch backend does not serve; use the llama backend"


class Settings(ModelSpec):
    @model_validator(mode="after")
    def _names_no_quantisation(self) -> Self:
        if quant := self.parsed_source.quant:
            raise ValueError(f"{quant.upper()} is a GGUF format, {_NOT_SERVED}, or set `dtype`")
        return self


def is_installed() -> bool:
    return all(find_spec(name) for name in ("torch", "transformers"))


def fetch(spec: ModelSpec, home: Path, *, refresh: bool = False) -> Path:
    folder = locate(spec.parsed_source, home, refresh=refresh)
    if not folder.is_dir():
        raise LoadError(f"{spec.source} is a GGUF model, {_NOT_SERVED}")
    return folder


def load(spec: ModelSpec, home: Path) -> "Engine":
    if not is_installed():
        raise LoadError(f"the torch backend is not installed; {INSTALL_COMMAND}")
    from backends.pytorch.building import build
    from backends.pytorch.devices import is_out_of_memory
    from backends.pytorch.memory import lean_loading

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
                "it does not fit in the device's memory; serve a quantised GGUF"
            ) from error
        raise
