"""A note in `home` for each running server, by which commands find one that has its own --port."""

import fcntl
import json
import logging
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

log = logging.getLogger(__name__)


@contextmanager
def published(home: Path, url: str, file: Path | None) -> Iterator[None]:
    """The note is locked while its server lives, so one that was left behind counts for nothing."""
    note = home / "servers" / f"{uuid.uuid4().hex}.json"
    with ExitStack() as stack:
        try:
            note.parent.mkdir(exist_ok=True)
            _live_notes(home)
            stream = stack.enter_context(note.open("w"))
            stack.callback(note.unlink, missing_ok=True)
            fcntl.flock(stream, fcntl.LOCK_EX)
            print(json.dumps([url, _name(file)]), file=stream, flush=True)
        except OSError as error:
            log.info("commands may need this server's --url, as %s: %s", note, error.strerror)
        yield


def running(home: Path, file: Path | None, *, or_any: bool = False) -> list[str]:
    """The URL of each server that was started with this settings file, or likewise with none."""
    notes = sorted(_live_notes(home))
    same = [url for url, its_file in notes if its_file == _name(file)]
    return same or [url for url, _ in notes if or_any]


def _live_notes(home: Path) -> list[list[str]]:
    """Deletes the others."""
    notes = []
    for note in (home / "servers").glob("*.json"):
        # One that does not parse is being written.
        with suppress(OSError, ValueError), note.open() as stream:
            fields = json.load(stream)
            try:
                fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                notes.append(fields)
            else:
                note.unlink()
    return notes


def _name(file: Path | None) -> str:
    return str(file.resolve()) if file else ""
