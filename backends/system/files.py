"""Reading files as editors save them, and writing files that are whole or absent."""

import codecs
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from backends.errors import LoadError


def read_text(path: Path) -> str:
    """UTF-8 or, as PowerShell and Notepad can write it, UTF-16; any line ending."""
    try:
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise LoadError(f"{path} is not UTF-8 text (byte {error.start}); save it so") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, default: Any = None) -> Any:
    """A missing file gives `default`, or an error where there is none."""
    if default is not None and not path.exists():
        return default
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path} is not valid JSON: {error}") from error


@contextmanager
def scratch_beside(target: Path, label: str) -> Iterator[Path]:
    """A path that is deleted afterwards, on the target's file system."""
    path = target.with_name(f"{target.name}.{os.getpid()}.{label}")
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """A path to write to, which becomes `target` only if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with scratch_beside(target, "partial") as partial:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
