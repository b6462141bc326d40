"""The disk tier's folder, which workers, gateways and commands all use at once.

A piece is at OWNER/MODEL-IDENTITY/NAME.kv. Any file may vanish at any time, and nothing is locked.
"""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple
from urllib.parse import quote, unquote

WHOLE, PARTIAL = ".kv", ".partial"
_LONGEST_LABEL = 200


class File(NamedTuple):
    path: Path
    size: int
    used_at: float

    @property
    def owner(self) -> str:
        return unquote(self.path.parent.parent.name)

    @property
    def model(self) -> str:
        return unquote(self.path.parent.name.rpartition("-")[0])


def model_folder(label: str, identity: str) -> str:
    return f"{quote(os.fsencode(label), safe='')[:_LONGEST_LABEL]}-{identity}"


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def path_of(self, owner: str, model: str, name: str) -> Path:
        """`model` is from `model_folder`."""
        return self._part_of(owner) / model / f"{name}{WHOLE}"

    def prepare(self, path: Path) -> None:
        for folder in (self.root, path.parent.parent, path.parent):
            folder.mkdir(0o700, exist_ok=True)

    def files(self) -> Iterator[File]:
        return (file for part in _children(self.root) for file in _files_in(part))

    def owners(self) -> set[str]:
        return {unquote(part.name) for part in _children(self.root)}

    def remove(self, paths: Iterable[Path]) -> None:
        for path in paths:
            path.unlink(missing_ok=True)
            with suppress(OSError):
                path.parent.rmdir()
                path.parent.parent.rmdir()

    def remove_expired(self, retention_seconds: float) -> None:
        oldest = time.time() - retention_seconds
        self.remove([each.path for each in self.files() if each.used_at < oldest])

    def revoke(self, owner: str) -> None:
        """Leaves a mark first, since a worker may yet save what the key's requests have read."""
        try:
            with suppress(FileNotFoundError):
                self._mark_of(owner).touch(0o600)
        finally:
            self.remove([each.path for each in _files_in(self._part_of(owner))])

    def is_revoked(self, owner: str) -> bool:
        return self._mark_of(owner).exists()

    def _part_of(self, owner: str) -> Path:
        return self.root / (quote(owner, safe="").replace(".", "%2E") or "%")

    def _mark_of(self, owner: str) -> Path:
        return self._part_of(owner).with_suffix(".revoked")


def _files_in(part: Path) -> Iterator[File]:
    for path in (path for model in _children(part) for path in _children(model)):
        with suppress(OSError):
            status = path.lstat()
            if path.suffix in (WHOLE, PARTIAL) and S_ISREG(status.st_mode):
                yield File(path, status.st_size, status.st_mtime)


def _children(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:
        return []
