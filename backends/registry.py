"""Finds a backend by name, through the `hearthgate.backends` entry points."""

from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

from backends.errors import LoadError
from backends.spec import ModelSpec

if TYPE_CHECKING:
    from backends.engine.runtime import Engine

GROUP = "hearthgate.backends"


class Loader(Protocol):
    """What an entry point names, usually a module."""

    def fetch(self, spec: ModelSpec, home: Path, *, refresh: bool = False) -> Path:
        """Bring the model onto this machine. `refresh` asks the hub for a newer revision."""

    def load(self, spec: ModelSpec, home: Path) -> "Engine": ...


def backend_names() -> list[str]:
    return sorted(entry_points(group=GROUP).names)


def loader_named(name: str) -> Loader:
    if name not in backend_names():
        raise LoadError(
            f"there is no backend {name!r}; the choices are {', '.join(backend_names())}"
        )
    return cast(Loader, entry_points(group=GROUP)[name].load())
