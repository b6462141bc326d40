"""Keeps each conversion under the home folder until it or its checkpoint changes."""

import glob
import logging
from pathlib import Path

from filelock import FileLock

from backends.artifacts.checkpoint import Checkpoint
from backends.artifacts.hub import describe, locate
from backends.artifacts.sources import Source
from backends.artifacts.storage import conversion_stem, digest, note_conversion
from backends.llamacpp.convert.formats import choose_format
from backends.llamacpp.convert.official.job import ConverterError
from backends.llamacpp.convert.official.package import VERSION
from backends.llamacpp.inventory import is_whole

log = logging.getLogger(__name__)

# Raise this when the converter's output changes, so that cached files are made again.
CONVERTER_VERSION = 3
_INPUTS = ["*.json", "*.jinja", "*/*.jinja", "*/config.json", "*.model"]
_INPUTS += ["*.safetensors", "*/*.safetensors", "*.bin"]


def fetch_gguf(source: Source, home: Path, *, refresh: bool = False) -> Path:
    """The GGUF file to serve, downloaded and converted as needed."""
    if folder := describe(source, home, refresh=refresh):
        check_convertible(folder, source, home)
    path = locate(source, home, refresh=refresh)
    return converted(path, source, home) if path.is_dir() else path


def check_convertible(folder: Path, source: Source, home: Path) -> None:
    """By the config alone. A conversion that exists needs no converter."""
    if not find_converted(folder, source, home):
        # Only then is it worth importing the converter.
        from backends.llamacpp.convert.choice import official_architecture

        official_architecture(Checkpoint(folder))


def conversion_path(folder: Path, source: Source, home: Path) -> Path:
    stem = conversion_stem(source, choose_format(Checkpoint(folder), source.quant), home)
    return _target(stem, folder)


def find_converted(folder: Path, source: Source, home: Path) -> Path | None:
    return target if is_whole(target := conversion_path(folder, source, home)) else None


def earlier_failure(folder: Path, source: Source, home: Path) -> str | None:
    """Why llama.cpp's converter failed on these very files, if it did."""
    note = failure_note(conversion_path(folder, source, home), source)
    return note.read_text("utf-8", "replace") if note.exists() else None


def converted(folder: Path, source: Source, home: Path) -> Path:
    if target := find_converted(folder, source, home):
        return target

    from backends.llamacpp.convert.writer import convert

    checkpoint = Checkpoint(folder)
    quant = choose_format(checkpoint, source.quant)
    stem = conversion_stem(source, quant, home)
    stem.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{stem}.lock"):
        if not is_whole(target := _target(stem, folder)):
            # Conversions of older weights, a damaged one, and the remains of one that was killed.
            for stale in stem.parent.glob(f"{glob.escape(stem.name)}-*"):
                stale.unlink()
            log.info("converting %s to GGUF, once", source.name)
            try:
                convert(checkpoint, target, quant, source.name, trusted=source.code)
            except ConverterError as error:
                if error.is_lasting:
                    failure_note(target, source).write_text(str(error), "utf-8", "replace")
                raise
            note_conversion(source, quant, home)
    return target


def _target(stem: Path, folder: Path) -> Path:
    files = sorted(path for pattern in _INPUTS for path in folder.glob(pattern))
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return Path(f"{stem}-{digest(repr((CONVERTER_VERSION, stamps)))}.gguf")


def failure_note(target: Path, source: Source) -> Path:
    """Another release of the converter, or the repo's own tokenizer, deserves another try."""
    return target.with_suffix(f".{VERSION}{'+py' * source.code}.failed")
