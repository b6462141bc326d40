"""What a saved piece is tied to. If any of it changes, the piece is not found."""

from contextlib import suppress
from pathlib import Path

from backends.artifacts.adapters import locate_adapter
from backends.artifacts.sources import split_parts
from backends.base import Adapter
from backends.engine.prefix_cache import Parked
from backends.engine.sequence import Sequence
from backends.engine.tiers.pieces import digest
from backends.errors import LoadError


def stamp(path: Path) -> str:
    """Of a model's file or folder, without reading it.

    The time of a file's last change is in it, which no copying tool can set back.
    """
    if path.is_dir():
        files = sorted(filter(Path.is_file, path.iterdir()))
    else:
        files = [path.with_name(name) for name in split_parts(path.name)]
    statuses = ((bytes(file.resolve()), file.stat()) for file in files)
    return digest([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in statuses])


def adapter_stamp(adapter: Adapter) -> str:
    """Its key, which no later loading has, if its files cannot be found."""
    with suppress(LoadError, OSError):
        return digest(stamp(locate_adapter(adapter.folder, adapter.path)), adapter.scale)
    return adapter.key


class Roots:
    """Names the start of each chain."""

    def __init__(self, identity: str, parameters: int) -> None:
        self._identity = identity
        self._parameters = max(1, parameters)
        self.adapters: dict[str, str] = {}

    def of(self, holder: Parked | Sequence) -> str:
        """An adapter is known by its files, since its key is new at each loading."""
        scope, _, adapter = holder.scope.rpartition(" ")
        return digest(self._identity, scope, self.adapters.get(adapter, adapter))

    def work(self, tokens: int) -> float:
        """What reading them costs, in a unit that holds for all the models on one disk."""
        return float(tokens * self._parameters)
