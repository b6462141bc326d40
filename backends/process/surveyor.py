"""Asks a short-lived process what loading a model would give."""

import asyncio
import json
import logging
import os
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from backends.artifacts.records import record_path
from backends.planning.room import Room
from backends.planning.survey import Survey
from backends.registry import claimant_names
from backends.spec import ModelSpec

log = logging.getLogger(__name__)

_BACKENDS = ("auto", "llama", "torch")
_PATIENCE_SECONDS = 60
_places = asyncio.Semaphore(4)


def files_stamp(model: ModelSpec, home: Path) -> int | None:
    """It changes when the model is fetched anew. None if there is nothing to survey."""
    if model.backend in _BACKENDS or model.backend in claimant_names():
        source = model.parsed_source
        with suppress(OSError, RuntimeError, ValueError):
            return (
                (source.path if source.is_local else record_path(source, home)).stat().st_mtime_ns
            )
    return None


async def take_survey(name: str, model: ModelSpec, room: Room) -> Survey | None:
    """None if its files are not here or cannot be read. Loading it would then say why."""
    if files_stamp(model, Path(room.home)) is None:
        return None
    async with _places:
        return await _ask(name, model, room)


async def _ask(name: str, model: ModelSpec, room: Room) -> Survey | None:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "backends.process.survey"),
        *(json.dumps(model.for_backend()), room.home),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        env=os.environ | room.environment(),
        start_new_session=True,
    )
    try:
        answer, errors = await asyncio.wait_for(process.communicate(), _PATIENCE_SECONDS)
        survey: Survey | None = msgspec.msgpack.decode(answer, type=Survey | None)
    except TimeoutError:
        log.warning("%s: its files were not read within %d s", name, _PATIENCE_SECONDS)
        return None
    except msgspec.DecodeError:
        log.warning(
            "%s: cannot read its files: %s", name, errors.decode(errors="replace").strip()[-300:]
        )
        return None
    finally:
        if process.returncode is None:
            process.kill()
    return survey
