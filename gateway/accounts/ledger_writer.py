"""The server's one writer to the ledger, which also watches the store for others' changes."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from sqlalchemy import Connection

from backends.system.supervision import supervised
from gateway.accounts import keys, ledger, shared_limits, unrecorded
from gateway.accounts.ledger import Entry, Spending
from gateway.errors import StoreError, as_gateway_error
from gateway.store import key_mark
from gateway.store.database import Store
from schemas.keys import Key

log = logging.getLogger(__name__)

T = TypeVar("T")
POLL_SECONDS = 0.25
# Writes what an entry pays for, in the same transaction. False if that was done already.
Claim = Callable[[Connection], bool]


class LedgerWriter:
    def __init__(self, store: Store, on_keys: Callable[[dict[str, Key]], None]) -> None:
        self._store = store
        self._on_keys = on_keys
        self._thread = ThreadPoolExecutor(1, "ledger")
        self._open = ExitStack()
        self._connection = self._open.enter_context(store.reading())
        store.prepare_for_ledger(self._connection)
        self._revision: object = None
        # Entries that are not known to be written, and who waits to hear.
        self._queue: list[Entry] = []
        self._claims: list[tuple[Claim, list[Entry]]] = []
        self._waiters: list[asyncio.Future[StoreError | None]] = []
        self._wake = asyncio.Event()
        # Held around each use of the connection, so that no entry is counted twice or not at all.
        self._busy = asyncio.Lock()
        self._failure: StoreError | None = None
        self._closing = False
        self._spent = Spending()
        unrecorded.recover(store)
        self._apply(self._read_changes())

    def spent_in(self, period: str, key_id: str) -> int:
        return self._spent[period, key_id]

    def check_writable(self) -> None:
        if self._failure is not None:
            raise as_gateway_error(self._failure)

    async def record(self, entry: Entry) -> None:
        """Returns once it is committed. If that fails it raises, and the entry is kept."""
        self._spent.update(ledger.spending_of([entry]))
        self._queue.append(entry)
        await self._next_commit()

    async def record_with(self, claim: Claim, *entries: Entry) -> None:
        """Both or neither are committed. If that fails it raises, and nothing is kept."""
        self._spent.update(ledger.spending_of(entries))
        self._claims.append((claim, list(entries)))
        await self._next_commit()

    async def _next_commit(self) -> None:
        self._waiters.append(written := asyncio.get_running_loop().create_future())
        self._wake.set()
        if failure := await written:
            raise as_gateway_error(failure)

    async def refresh(self) -> None:
        async with self._busy:
            self._apply(await self._on_thread(self._read_changes))

    async def run(self) -> None:
        await supervised(self._keep_writing)
        await self._flush()
        unrecorded.save(self._store, self._queue)
        self._open.close()

    async def _keep_writing(self) -> None:
        """Entries that come during one commit make the next group."""
        loop, next_poll = asyncio.get_running_loop(), 0.0
        while not self._closing:
            timer = loop.call_later(POLL_SECONDS, self._wake.set)
            await self._wake.wait()
            timer.cancel()
            self._wake.clear()
            if time.monotonic() >= next_poll:
                # The write that follows fails too, and reports it.
                with suppress(StoreError):
                    await self.refresh()
                next_poll = time.monotonic() + POLL_SECONDS
            await self._flush()

    def stop(self) -> None:
        self._closing = True
        self._wake.set()

    async def _flush(self) -> None:
        async with self._busy:
            group, waiters, self._waiters = self._queue[:], self._waiters, []
            claims, self._claims = self._claims, []
            try:
                await self._on_thread(self._write, group, claims, self._failure is not None)
            except StoreError as error:
                # What the claims would have spent is forgotten at the next reading.
                self._revision = None
                if self._failure is None:
                    log.error("%s; requests are refused until it can be written", error)
                self._failure = error
                # Their replies are withheld.
                self._queue[: len(group)] = map(_as_failed, group)
            else:
                if self._failure is not None:
                    log.warning("the store can be written again, and no request is missing from it")
                self._failure = None
                del self._queue[: len(group)]
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(self._failure)

    def _write(
        self, group: list[Entry], claims: list[tuple[Claim, list[Entry]]], is_retry: bool
    ) -> None:
        """An empty group finds a lock before any work is done that could not be recorded."""
        self._store.check_in_place()
        store = self._store
        with store.transaction(self._connection, alone=False):
            if is_retry or store.is_shared or store.revision(self._connection) != self._revision:
                store.check_version(self._connection)
                group = ledger.unwritten(self._connection, group) if is_retry else group
            won = [each for claim, entries in claims if claim(self._connection) for each in entries]
            ledger.write(self._connection, group + won)
            if store.is_shared:
                shared_limits.settle(self._connection, group + won)

    def _read_changes(self) -> tuple[dict[str, Key] | None, Spending | None]:
        store, connection = self._store, self._connection
        with store.explained():
            if (revision := store.revision(connection)) == self._revision:
                return None, ledger.read_spending(connection) if store.is_shared else None
            store.check_version(connection)
            changes = keys.by_digest(connection), ledger.read_spending(connection)
        if changes[0]:
            key_mark.put(store.path.parent)
        self._revision = revision
        return changes

    def _apply(self, changes: tuple[dict[str, Key] | None, Spending | None]) -> None:
        known, spent = changes
        if spent is not None:
            claimed = [each for _, entries in self._claims for each in entries]
            self._spent = spent + ledger.spending_of(self._queue + claimed)
        if known is not None:
            self._on_keys(known)

    async def _on_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        """Any failure counts as the store's, so that those who wait for a commit hear of it."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
        except StoreError:
            raise
        except Exception as error:
            if self._failure is None:
                log.exception("the ledger failed in an unforeseen way")
            raise StoreError(self._store.name, "an internal error; the log has it") from error


def _as_failed(entry: Entry) -> Entry:
    return entry._replace(outcome="failed") if entry.outcome == "ok" else entry
