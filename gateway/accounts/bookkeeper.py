"""The server's one writer to the ledger, which also watches the store for others' changes."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from sqlalchemy import Connection

from gateway.accounts import keys, ledger, leftovers
from gateway.accounts.ledger import Entry, Spending
from gateway.accounts.store import Store, StoreError, check_version, explained
from gateway.errors import APIError, unavailable
from schemas.keys import Key

log = logging.getLogger(__name__)

T = TypeVar("T")
POLL_SECONDS = 0.25
# Writes what an entry pays for, in the same transaction. False if that was done already.
Claim = Callable[[Connection], bool]


class Bookkeeper:
    def __init__(self, store: Store, on_keys: Callable[[dict[str, Key]], None]) -> None:
        self._store = store
        self._on_keys = on_keys
        self._thread = ThreadPoolExecutor(1, "ledger")
        self._open = ExitStack()
        self._connection = self._open.enter_context(store.reading())
        # A commit then survives the death of the process, though not of the machine, without
        # waiting for the disk. Changes to keys go through other connections, which do wait.
        self._connection.exec_driver_sql("PRAGMA synchronous = NORMAL")
        self._data_version: int | None = None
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
        leftovers.take_in(store)
        self._apply(self._read_changes())

    def spent_in(self, period: str, key_id: str) -> int:
        return self._spent[period, key_id]

    def check_writable(self) -> None:
        if self._failure is not None:
            raise store_unavailable(self._failure)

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
            raise store_unavailable(failure)

    async def refresh(self) -> None:
        async with self._busy:
            self._apply(await self._on_thread(self._read_changes))

    async def run(self) -> None:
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
        await self._flush()
        leftovers.put_aside(self._store, self._queue)
        self._open.close()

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
                self._data_version = None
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
        with self._store.transaction(self._connection):
            if is_retry or self._version_now() != self._data_version:
                check_version(self._store.path, self._connection)
                group = ledger.unwritten(self._connection, group) if is_retry else group
            won = [each for claim, entries in claims if claim(self._connection) for each in entries]
            ledger.write(self._connection, group + won)

    def _version_now(self) -> int | None:
        """It changes whenever another connection commits."""
        return self._connection.exec_driver_sql("PRAGMA data_version").scalar()

    def _read_changes(self) -> tuple[dict[str, Key], Spending] | None:
        with explained(self._store.path):
            if (version := self._version_now()) == self._data_version:
                return None
            check_version(self._store.path, self._connection)
            changes = keys.by_digest(self._connection), ledger.read_spending(self._connection)
        self._data_version = version
        return changes

    def _apply(self, changes: tuple[dict[str, Key], Spending] | None) -> None:
        if changes is not None:
            claimed = [each for _, entries in self._claims for each in entries]
            self._spent = changes[1] + ledger.spending_of(self._queue + claimed)
            self._on_keys(changes[0])

    def _on_thread(self, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)


def _as_failed(entry: Entry) -> Entry:
    return entry._replace(outcome="failed") if entry.outcome == "ok" else entry


def store_unavailable(error: StoreError) -> APIError:
    message = f"The server cannot use its store of keys and usage: {error.cause}."
    return unavailable(f"{message} Tell its admin, or try again later.", "store_unavailable")
