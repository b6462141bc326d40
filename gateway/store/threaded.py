"""The store as the event loop uses it: each query runs on a thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from typing import Any, TypeVar

from sqlalchemy import Connection

from backends.system.lanes import Lanes
from gateway.errors import GatewayError, StoreError, as_gateway_error
from gateway.store.database import Store
from gateway.store.files import PAUSE_SECONDS

T = TypeVar("T")


class ThreadedStore:
    def __init__(self, database: Store) -> None:
        self.database = database
        # Threads of their own, so that a long report holds up no prompt and no revocation.
        self._readers, self._writer = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
        self._long_jobs, self._lanes = ThreadPoolExecutor(4), Lanes(width=1)

    async def read(self, query: Callable[..., T], *arguments: Any) -> T:
        """`query` takes a connection, then the arguments."""
        return await _run(self._readers, self.database.reading, query, *arguments)

    async def write(self, action: Callable[..., T], *arguments: Any) -> T:
        """As `read`, in a transaction."""
        return await _run(self._writer, self.database.writing, action, *arguments)

    async def in_steps(self, work: Callable[..., T], *arguments: Any) -> T:
        """For long work that has its own transactions. It takes the store, then the arguments."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._long_jobs, work, self.database, *arguments)

    async def for_key(self, work: Callable[..., T], key_id: str, *arguments: Any) -> T:
        """As `in_steps`, on a thread of the key's own. `work` takes the key after the store."""
        future = Future[T]()

        def task() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work(self.database, key_id, *arguments))
                except Exception as error:
                    future.set_exception(error)

        self._lanes.submit(key_id, task)
        return await asyncio.wrap_future(future)

    async def sweep(self, *kinds: Callable[[Connection], bool]) -> None:
        """Deletes a little at a time, so that the ledger never waits long."""
        # The ledger reports a store that cannot be written.
        with suppress(GatewayError):
            for remove_some in kinds:
                steps = 0
                while await self.write(remove_some):
                    steps += 1
                    await asyncio.sleep(PAUSE_SECONDS)
                if steps:
                    await self.read(self.database.shrink)


async def _run(
    threads: ThreadPoolExecutor,
    connect: Callable[[], AbstractContextManager[Connection]],
    work: Callable[..., T],
    *arguments: Any,
) -> T:
    def connected() -> T:
        with connect() as connection:
            return work(connection, *arguments)

    try:
        return await asyncio.get_running_loop().run_in_executor(threads, connected)
    except StoreError as error:
        raise as_gateway_error(error) from error
