"""Runs a file as a batch with no server, in a store of its own beside the output."""

import asyncio
import hashlib
import shutil
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import uvloop
from filelock import FileLock, Timeout
from tqdm import tqdm

from backends.errors import ConfigError
from backends.system.files import atomic
from gateway.accounts.keys import ANONYMOUS
from gateway.accounts.registry import AccountRegistry
from gateway.app import Gateway
from gateway.batches import records
from gateway.errors import GatewayError
from gateway.models.catalog import Catalog
from gateway.settings import Settings
from gateway.store import files
from gateway.store.database import Store
from schemas.openai.batches import Batch

_OWNER, _FOREVER, _NO_QUOTA_MB = ANONYMOUS.id, 10**10, 10**9


class Finished(NamedTuple):
    batch: Batch
    seconds: float
    # The lines that an earlier run had done.
    resumed: int


def run_file(settings: Settings, source: Path, output: Path, errors: Path) -> Finished:
    work = output.with_name(f"{output.name}.partial")
    work.mkdir(exist_ok=True)
    settings.server.store_responses, settings.server.max_storage_mb = False, _NO_QUOTA_MB
    try:
        with FileLock(work / "lock", timeout=0), closing(Store(work)) as store:
            finished = uvloop.run(_run(settings, store, _batch_for(store, source)))
            if not finished.batch.errors:
                _export(store, finished.batch.error_file_id, errors)
                _export(store, finished.batch.output_file_id, output)
                output.touch()
    except Timeout:
        raise ConfigError(f"another `hearthgate batch` is writing {output}") from None
    shutil.rmtree(work)
    if problems := finished.batch.errors:
        raise ConfigError(f"{source}: {problems.data[0].message}")
    return finished


def _batch_for(store: Store, source: Path) -> Batch:
    """The same content is the same batch, so the same command goes on where it stopped."""
    with source.open("rb") as data:
        id_ = f"batch_{hashlib.file_digest(data, 'sha256').hexdigest()}"
        with store.writing() as connection:
            records.keep_only(connection, id_)
            with suppress(GatewayError):
                return records.find(connection, _OWNER, id_)
        data.seek(0)
        parts = iter(partial(data.read, files.PART_BYTES), b"")
        file = files.write_hidden(store, _OWNER, "input", "batch", parts)
    fields = {"endpoint": "", "completion_window": "", "created_at": file.created_at}
    with store.writing() as connection:
        files.publish(connection, file, _FOREVER)
        batch = Batch.model_validate(fields | {"id": id_, "input_file_id": file.id})
        return records.create(connection, _OWNER, batch, _NO_QUOTA_MB * 2**20)


async def _run(settings: Settings, store: Store, batch: Batch) -> Finished:
    """Models are loaded when a line first asks for them."""
    accounts, catalog = AccountRegistry(store, None), Catalog(settings)
    catalog.machine.is_starting = False
    recording = asyncio.create_task(accounts.ledger.run())
    running = asyncio.create_task(Gateway(settings.server, catalog, accounts).batches.run())
    began, resumed = time.monotonic(), batch.request_counts.completed
    try:
        batch = await _follow(accounts, batch)
        return Finished(batch, time.monotonic() - began, resumed)
    finally:
        running.cancel()
        await asyncio.wait([running])
        await catalog.close()
        accounts.ledger.stop()
        await recording


async def _follow(accounts: AccountRegistry, batch: Batch) -> Batch:
    counts = batch.request_counts
    with tqdm(unit=" lines", initial=counts.completed + counts.failed, disable=None) as bar:
        while batch.status not in ("completed", "failed"):
            # Counting takes longer as there are more lines.
            await asyncio.sleep(max(0.25, counts.total / 50_000))
            accounts.ledger.check_writable()
            batch = await accounts.store.read(records.find, _OWNER, batch.id)
            counts = batch.request_counts
            bar.total = counts.total or None
            bar.update(counts.completed + counts.failed - bar.n)
    return batch


def _export(store: Store, file_id: str | None, target: Path) -> None:
    if file_id is None:
        target.unlink(missing_ok=True)
        return
    with store.reading() as connection:
        file = files.find(connection, _OWNER, file_id)
    with atomic(target) as partial_path, partial_path.open("wb") as stream:
        stream.writelines(files.read(store, file))
