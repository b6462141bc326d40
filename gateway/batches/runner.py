"""Finds the batches that no one is running, and runs them."""

import asyncio
import logging
from contextlib import suppress

from gateway.batches import records
from gateway.batches.line_runner import LineRunner
from gateway.batches.records import Lease, LeaseLostError
from gateway.batches.run import Run
from gateway.errors import GatewayError, StoreError

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


class Runner:
    def __init__(self, line_runner: LineRunner) -> None:
        self._line_runner, self._accounts = line_runner, line_runner.service.accounts
        self._runs: dict[Lease, Run] = {}
        self._news = asyncio.Event()

    def wake(self) -> None:
        self._news.set()
        for run in self._runs.values():
            run.wake()

    async def run(self) -> None:
        """Until it is cancelled, which leaves its batches for the next runner."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._news.clear()
                for lease in await self._claim():
                    self._runs[lease] = Run(self._line_runner, lease)
                    tasks.create_task(self._see_through(lease))
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._news.wait(), _POLL_SECONDS)

    async def _claim(self) -> list[Lease]:
        accounts, held = self._accounts, list(self._runs)
        # The ledger reports a store that cannot be used.
        with suppress(GatewayError):
            accounts.ledger.check_writable()
            if await accounts.store.read(records.unclaimed, held):
                # Another gateway may have made its key a moment ago.
                await accounts.refresh()
                return await accounts.store.write(records.claim, held)
        return []

    async def _see_through(self, lease: Lease) -> None:
        try:
            await self._runs[lease].run()
        except* (LeaseLostError, GatewayError, StoreError) as errors:
            log.warning("%s was interrupted, and will go on: %r", lease.batch_id, errors.exceptions)
            await asyncio.sleep(records.LEASE_SECONDS)
        except* Exception:
            log.exception("%s failed, and will be tried again", lease.batch_id)
            await asyncio.sleep(records.LEASE_SECONDS)
        finally:
            with suppress(GatewayError):
                await self._accounts.store.write(records.give_up, lease)
            del self._runs[lease]
