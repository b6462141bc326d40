"""Brings a model's files onto this machine, and frees them."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from backends.artifacts import progress, storage
from backends.artifacts.sources import Source
from backends.process.worker import Worker
from gateway.models.machine import Machine
from gateway.models.managed import ManagedModel
from gateway.settings import ModelSettings

# A worker does not say when it has all its files. If no other follows this soon, it is loading.
_NEXT_FILE_SECONDS = 1.0


class Progress(NamedTuple):
    status: Literal["downloading", "converting", "loading"]
    file: str | None = None
    # In bytes.
    completed: int | None = None
    total: int | None = None

    @property
    def is_part_way(self) -> bool:
        return self.status == "downloading" and self.completed != self.total


async def load(managed: ManagedModel) -> AsyncIterator[Progress]:
    """Raises LoadError. It is one step, so that what cannot fit is refused before its download."""
    news = asyncio.Queue[progress.Progress | None]()
    managed.on_progress = news.put_nowait
    loading = asyncio.create_task(_load(managed))
    loading.add_done_callback(lambda _: news.put_nowait(None))
    patience: float | None = None
    try:
        while True:
            try:
                step = await asyncio.wait_for(news.get(), patience)
            except TimeoutError:
                patience = None
                yield Progress("loading")
                continue
            if step is None:
                break
            patience = _NEXT_FILE_SECONDS if step.total and step.completed == step.total else None
            yield Progress(step.status, step.file, step.completed, step.total)
        loading.result()
    finally:
        loading.cancel()
        managed.on_progress = None


async def _load(managed: ManagedModel) -> None:
    await managed.acquire()
    managed.release()


async def fetch(name: str, model: ModelSettings, machine: Machine) -> None:
    """Raises LoadError. On a cluster it does nothing, as each node fetches for itself."""
    if machine.ray_address:
        return
    server = machine.settings
    worker = Worker(name, model, server.home, server.log_level, server.log_format)
    try:
        await worker.fetch()
    finally:
        await worker.close()


def sources_of(models: Iterable[ModelSettings]) -> list[Source]:
    specs = (spec for model in models if not model.is_upstream for spec in (model, model.draft))
    return [spec.parsed_source for spec in specs if spec]


def missing(sources: Iterable[Source], home: Path) -> list[Source]:
    """Those of which nothing has been downloaded or converted."""
    return [source for source in sources if not storage.stored_files(source, home)]


def free(
    sources: Iterable[Source],
    others: Iterable[ModelSettings],
    home: Path,
    spared: Iterable[Source] = (),
) -> int:
    """Deletes what was downloaded or converted for them, unless `others` or `spared` use it."""
    keep = [*sources_of(others), *spared]
    return sum(storage.free(source, home, keep) for source in sources)
