"""Reading files as editors save them, and writing files that are whole or absent."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from backends.errors import LoadError


def as_text(data: io.BufferedReader, errors: str = "strict") -> io.TextIOWrapper:
    """UTF-8 or, as PowerShell and Notepad can write it, UTF-16; any line ending."""
    return io.TextIOWrapper(data, json.detect_encoding(data.peek(4)), errors)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as data:
            return as_text(data).read()
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise LoadError(f"{path} is not UTF-8 text (byte {error.start}); save it so") from error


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
