"""Keeps what is slow to make from one run to the next, in pytest's cache folder."""

import hashlib
import shutil
from importlib.metadata import version

from filelock import FileLock

from tests.support.server import ROOT


def key(sources, packages, *more):
    """Changes with any of these files or folders of the checkout, or packages' versions."""
    paths = [ROOT / source for source in sources]
    files = [file for p in paths for file in (sorted(p.rglob("*.py")) if p.is_dir() else [p])]
    parts = [file.read_bytes() for file in files], list(map(version, packages)), more
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def kept(shelf, name, make):
    """The folder `name`, which one process fills with `make`. It replaces the shelf's others."""
    folder, partial = shelf / name, shelf / "partial"
    with FileLock(shelf / "lock"):
        if not folder.exists():
            for stale in shelf.iterdir():
                if stale.is_dir():
                    shutil.rmtree(stale)
            partial.mkdir()
            make(partial)
            partial.rename(folder)
    return folder
