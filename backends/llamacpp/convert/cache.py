"""Keeps each conversion under the home folder until it or its checkpoint changes."""

import glob
import hashlib
import logging
from pathlib import Path

from filelock import FileLock

from backends.artifacts.checkpoint import Checkpoint
from backends.artifacts.sources import Source
from backends.llamacpp.convert.formats import choose_format
from backends.llamacpp.inventory import is_whole

log = logging.getLogger(__name__)

# Raise this when the converter's output changes, so that cached files are made again.
CONVERTER_VERSION = 2


def converted(folder: Path, source: Source, home: Path) -> Path:
    checkpoint = Checkpoint(folder)
    quant = choose_format(checkpoint, source.quant)
    origin = str(folder.resolve()) if source.is_local else source.location
    family = f"{source.name}-{quant}-{_digest(origin)}"
    target = home / "models" / f"{family}-{_digest(_fingerprint(folder))}.gguf"
    if is_whole(target):
        return target

    from backends.llamacpp.convert.writer import convert

    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_name(f"{family}.lock")):
        if not is_whole(target):
            # Conversions of older weights, a damaged one, and the remains of one that was killed.
            for stale in target.parent.glob(f"{glob.escape(family)}-*"):
                stale.unlink()
            log.info("converting %s to GGUF, once", source.name)
            convert(checkpoint, target, quant, source.name)
    return target


def _fingerprint(folder: Path) -> str:
    patterns = ("*.json", "*.jinja", "*/*.jinja", "*.safetensors", "*/config.json")
    files = sorted(path for pattern in patterns for path in folder.glob(pattern))
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return repr((CONVERTER_VERSION, stamps))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
