"""Brings a model's files onto this machine, and frees them."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from backends.artifacts import progress, storage
from backends.artifacts.sources import Source
from backends.process.worker import Worker
from gateway.models.machine import Machine
from gateway.settings import ModelSettings


class Progress(NamedTuple):
    status: Literal["downloading", "converting", "loading"]
    file: str | None = None
    # In bytes.
    completed: int | None = None
    total: int | None = None

    @property
    def is_downloading_weights(self) -> bool:
        is_weights = (self.file or "").lower().endswith((".gguf", ".safetensors"))
        return is_weights and self.status == "downloading"


async def fetch(name: str, model: ModelSettings, machine: Machine) -> AsyncIterator[Progress]:
    """In a process of its own, which ends if this is not read to its end. Raises LoadError."""
    if machine.ray_address:
        # Each node fetches for itself.
        return
    server, news = machine.settings, asyncio.Queue[progress.Progress | None]()
    worker = Worker(name, model, server.home, server.log_level, server.log_format)
    worker.on_progress = news.put_nowait
    fetching = asyncio.create_task(worker.fetch())
    fetching.add_done_callback(lambda _: news.put_nowait(None))
    try:
        while step := await news.get():
            yield Progress(step.status, step.file, step.completed, step.total)
        fetching.result()
    finally:
        fetching.cancel()
        await worker.close()


def sources_of(models: Iterable[ModelSettings]) -> list[Source]:
    specs = (spec for model in models if not model.is_upstream for spec in (model, model.draft))
    return [spec.parsed_source for spec in specs if spec]


def missing(sources: Iterable[Source], home: Path) -> list[Source]:
    """Those of which nothing has been downloaded or converted."""
    return [source for source in sources if not storage.stored_files(source, home)]


def free(sources: Iterable[Source], others: Iterable[ModelSettings], home: Path) -> int:
    """Deletes what was downloaded or converted for them, unless one of `others` uses it."""
    keep = sources_of(others)
    return sum(storage.free(source, home, keep) for source in sources)
