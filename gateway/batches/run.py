"""Takes one batch from wherever it stands to its end."""

import asyncio
import time
from contextlib import suppress

from sqlalchemy import Connection

from gateway.batches import lines, records
from gateway.batches.intake import take_in
from gateway.batches.line_runner import LineRunner
from gateway.batches.lines import Line
from gateway.batches.records import Lease
from gateway.batches.results import conclude
from gateway.errors import GatewayError
from gateway.store import quota
from schemas.openai.batches import Batch, BatchError, BatchErrors, BatchStatus

# Lines are handed out beyond those that a model can run, so that its next step is full too.
_LINES_IN_HAND = 8
_BYTES_IN_FLIGHT = 2**25
_RENEWAL_SECONDS = 1.0


class Run:
    def __init__(self, line_runner: LineRunner, lease: Lease) -> None:
        self._line_runner, self._lease, self._service = line_runner, lease, line_runner.service
        self._store, self._settings = self._service.accounts.store, self._service.settings
        # Set once the batch is cancelled or has expired.
        self._abandoned = asyncio.Event()
        self._check_now = asyncio.Event()
        # Set if lines were left out because their results would have had no room.
        self._no_room: GatewayError | None = None

    def wake(self) -> None:
        self._check_now.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            renewing = tasks.create_task(self._keep_lease())
            await self._work()
            renewing.cancel()
        await self._store.sweep(lines.remove_some_finished)

    async def _work(self) -> None:
        lease = self._lease
        batch = await self._renew()
        if not batch.in_progress_at:
            try:
                await self._store.in_steps(take_in, lease, batch, self._settings)
            except GatewayError as error:
                await self._store.write(_fail, lease, error)
                return
            await self._store.write(_advance, lease, "in_progress")
        async with asyncio.TaskGroup() as tasks:
            both = [tasks.create_task(work) for work in (self._run_lines(), self._abandoned.wait())]
            await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
            for task in both:
                task.cancel()
        # Results that were on their way to the store get there first.
        await self._service.accounts.ledger.record_with(lambda _: True)
        batch = await self._store.write(_advance, lease, "finalizing")
        seconds = self._settings.retention_seconds
        await self._store.in_steps(conclude, lease, batch, seconds, self._no_room)

    async def _run_lines(self) -> None:
        # The size of each line that runs.
        running: dict[asyncio.Task[None], int] = {}
        last: Line | None = None
        async with asyncio.TaskGroup() as tasks:
            while page := await self._store.read(lines.next_waiting, self._lease.batch_id, last):
                for last in page:
                    while self._is_full(running):
                        done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                        running = {task: size for task, size in running.items() if task not in done}
                        if not await self._has_room():
                            return
                    work = self._line_runner.run(self._lease, last, self._abandoned)
                    running[tasks.create_task(work)] = len(last.data)

    async def _has_room(self) -> bool:
        most = self._settings.storage_bytes
        if await self._store.read(quota.used, self._lease.key_id) > most:
            self._no_room = quota.StorageFullError(most)
        return self._no_room is None

    def _is_full(self, running: dict[asyncio.Task[None], int]) -> bool:
        places = max(model.places for model in self._service.catalog.models.values())
        return len(running) >= places + _LINES_IN_HAND or sum(running.values()) > _BYTES_IN_FLIGHT

    async def _keep_lease(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._check_now.wait(), _RENEWAL_SECONDS)
            self._check_now.clear()
            await self._renew()

    async def _renew(self) -> Batch:
        batch = await self._store.write(records.renew, self._lease)
        if batch.cancelling_at or time.time() >= (batch.expires_at or float("inf")):
            self._abandoned.set()
        return batch


def _advance(connection: Connection, lease: Lease, status: BatchStatus) -> Batch:
    """A batch that is being cancelled goes through its steps under that name."""
    batch = records.renew(connection, lease)
    if not batch.cancelling_at:
        return records.move(connection, batch, status)
    times = {f"{status}_at": int(time.time()), "cancelling_at": batch.cancelling_at}
    return records.move(connection, batch, "cancelling", **times)


def _fail(connection: Connection, lease: Lease, error: GatewayError) -> None:
    errors = BatchErrors(
        data=[BatchError(code=error.code, message=error.message, param=error.param)]
    )
    records.move(connection, records.renew(connection, lease), "failed", errors=errors)
