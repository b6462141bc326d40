"""Finds a backend by name, through the `hearthgate.backends` entry points."""

from functools import cache
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from backends.base import ModelInfo
from backends.errors import LoadError
from backends.spec import ModelSpec

if TYPE_CHECKING:
    from backends.engine.runtime import Engine

GROUP = "hearthgate.backends"
# Those that `auto` asks whether a model is theirs.
CLAIMANTS = "hearthgate.claimants"


class Loader:
    """A backend's module, which is handed only settings that its own `Settings` has accepted."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self.settings_type: type[ModelSpec] = getattr(module, "Settings", ModelSpec)

    def fetch(self, spec: ModelSpec, home: Path, *, refresh: bool = False) -> Path:
        """Bring the model onto this machine. `refresh` asks the hub for a newer revision."""
        path: Path = self._module.fetch(self.validate(spec), home, refresh=refresh)
        return path

    def load(self, spec: ModelSpec, home: Path) -> "Engine":
        engine: Engine = self._module.load(self.validate(spec), home)
        return engine

    def survey(self, spec: ModelSpec, folder: Path | None) -> ModelInfo | None:
        """What the model would be, if the backend can tell without loading it."""
        survey = getattr(self._module, "survey", None)
        return survey(self.validate(spec), folder) if survey else None

    def validate(self, spec: ModelSpec) -> ModelSpec:
        try:
            return self.settings_type.model_validate(spec.for_backend())
        except ValidationError as error:
            problem = error.errors()[0]
            where = f"`{'.'.join(map(str, problem['loc']))}`: " if problem["loc"] else ""
            raise LoadError(where + problem["msg"].removeprefix("Value error, ")) from error


@cache
def _installed(group: str = GROUP) -> EntryPoints:
    """Finding them reads a file of every installed package."""
    return entry_points(group=group)


def backend_names() -> list[str]:
    return sorted(_installed().names)


def loader_named(name: str) -> Loader:
    if name not in backend_names():
        # A plug-in may have been installed since, for a reload.
        _installed.cache_clear()
    if name not in backend_names():
        raise LoadError(
            f"there is no backend {name!r}; the choices are {', '.join(backend_names())}"
        )
    return Loader(_installed()[name].load())


def claimant_names() -> list[str]:
    return sorted(_installed(CLAIMANTS).names)


def claimant_of(spec: ModelSpec, folder: Path | None) -> str | None:
    """`folder` has the model's config.json, if it is a checkpoint."""
    claimants = _installed(CLAIMANTS)
    return next((n for n in claimant_names() if claimants[n].load().claims(spec, folder)), None)
