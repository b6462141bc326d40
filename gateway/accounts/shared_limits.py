"""Holds a key to its limits over all the gateways that share a PostgreSQL store.

Under a lock on the key, an Account is built from what the store says, and asked as a gateway's own
would be. Times are the database's, so the gateways' clocks need not agree.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from sqlalchemy import Connection, Float, delete, func, insert, select, update

from gateway.accounts.ledger import Entry, add_rows, periods
from gateway.accounts.limits import Account
from gateway.accounts.rates import MINUTE, Window
from gateway.errors import StoreError
from gateway.store.database import Store
from gateway.store.tables import holds, rates, spending

T = TypeVar("T")
# What a gateway that has died was holding comes free after this long.
LEASE_SECONDS = 15
_TICKS_PER_SECOND, _POLL_SECONDS, _THREADS = 10, 0.05, 4
_NOW = func.extract("epoch", func.clock_timestamp()).cast(Float)


class SharedLimits:
    def __init__(self, store: Store) -> None:
        self._store = store
        # Each key has one of them, so that its calls reach the store in order.
        self._threads = [ThreadPoolExecutor(1, "limits") for _ in range(_THREADS)]
        self._held: set[str] = set()

    async def enter(self, account: Account, id_: str, *, is_live: bool, is_new: bool) -> None:
        """Raises as `Account.check_entry` does. A request that is not new has been counted."""

        def admit(connection: Connection, shared: Account, now: float) -> None:
            if is_live and is_new:
                shared.check_entry()
                shared.enter()
                _count(connection, shared.key.id, now, requests=1)
            row = {"id": id_, "key_id": shared.key.id, "is_live": is_live, "reserved": 0}
            connection.execute(insert(holds).values(**row, until=now + LEASE_SECONDS))

        self._held.add(id_)
        await asyncio.wrap_future(self._on_shared(account, admit))

    async def reserve(
        self, account: Account, id_: str, prompt: int | None, least: int, most: int
    ) -> int:
        """As `Account.reserve`."""

        def attempt(connection: Connection, shared: Account, now: float) -> int | None:
            if (granted := shared.try_to_reserve(prompt, least, most)) is not None:
                connection.execute(update(holds).where(holds.c.id == id_).values(reserved=granted))
                _count(connection, shared.key.id, now, tokens=prompt or 0)
            return granted

        if account.key.budget is None and not account.key.tpm:
            return most
        async with account.turns[prompt is None]:
            while True:
                if prompt is not None or not account.turns[False].locked():
                    granted = await asyncio.wrap_future(self._on_shared(account, attempt))
                    if granted is not None:
                        return granted
                await asyncio.sleep(_POLL_SECONDS)

    def leave(self, account: Account, id_: str, *, is_settled: bool) -> None:
        """`settle` ends the hold of a request that reaches the ledger."""
        self._held.discard(id_)
        if not is_settled:
            self._thread_of(account).submit(self._change, delete(holds).where(holds.c.id == id_))

    async def keep_leases(self) -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / 5)
            # Rows that a ledger is deleting are passed over, or the two could wait for each other.
            own = (
                select(holds.c.id)
                .where(holds.c.id.in_(self._held))
                .with_for_update(skip_locked=True)
            )
            await asyncio.to_thread(
                self._change,
                update(holds).where(holds.c.id.in_(own)).values(until=_NOW + LEASE_SECONDS),
                delete(holds).where(holds.c.until < _NOW - 3600),
                delete(rates).where(rates.c.tick < (_NOW - 2 * MINUTE) * _TICKS_PER_SECOND),
            )

    def _change(self, *statements: Any) -> None:
        """If it fails, time does the same."""
        with suppress(StoreError), self._store.reading() as connection:
            for statement in statements:
                connection.execute(statement)

    def _thread_of(self, account: Account) -> ThreadPoolExecutor:
        return self._threads[hash(account.key.id) % _THREADS]

    def _on_shared(
        self, account: Account, work: Callable[[Connection, Account, float], T]
    ) -> Future[T]:
        def locked() -> T:
            store = self._store
            with store.reading() as connection, store.transaction(connection, alone=False):
                # A crash would lose a moment's rates, which are not worth a wait for the disk.
                connection.exec_driver_sql("SET LOCAL synchronous_commit = off")
                lock = func.pg_advisory_xact_lock(1, func.hashtext(account.key.id))
                connection.execute(select(lock))
                now = connection.scalars(select(_NOW)).one()
                shared = _read(connection, account, now)
                try:
                    return work(connection, shared, now)
                finally:
                    # For the reply's headers. Only the local count has replies under way.
                    account.requests = shared.requests
                    if shared.tokens.total >= account.tokens.total:
                        account.tokens = shared.tokens

        return self._thread_of(account).submit(locked)


def settle(connection: Connection, entries: Sequence[Entry]) -> None:
    """In the ledger's transaction, so that tokens are always either held or spent."""
    if not entries:
        return
    ended = delete(holds).where(holds.c.id.in_([entry.id for entry in entries]))
    rows = connection.execute(ended.returning(holds.c.id, holds.c.is_live, _NOW))
    live = {id_: now for id_, is_live, now in rows if is_live}
    for entry in sorted(entries, key=lambda each: each.key_id):
        if entry.id in live:
            _count(connection, entry.key_id, min(live.values()), tokens=entry.completion_tokens)


def _count(
    connection: Connection, key_id: str, now: float, requests: int = 0, tokens: int = 0
) -> None:
    if requests or tokens:
        add_rows(connection, rates, [(key_id, int(now * _TICKS_PER_SECOND), requests, tokens)])


def _read(connection: Connection, account: Account, now: float) -> Account:
    """Holds come before spending: a request that ends in between counts twice, and never not."""
    key = account.key
    sums = func.count().filter(holds.c.is_live), func.coalesce(func.sum(holds.c.reserved), 0)
    running, reserved = connection.execute(
        select(*sums).where(holds.c.key_id == key.id, holds.c.until > now)
    ).one()
    own = spending.c.key_id == key.id, spending.c.period == periods(time.time())[key.budget_period]
    spent = connection.scalar(select(spending.c.tokens).where(*own)) or 0
    recent = rates.c.key_id == key.id, rates.c.tick > (now - MINUTE) * _TICKS_PER_SECOND
    uses = connection.execute(select(rates).where(*recent).order_by(rates.c.tick)).all()
    shared = Account(key, lambda *_: spent)
    shared.running, shared.reserved = running, int(reserved)
    shared.requests = Window((now - use.tick / _TICKS_PER_SECOND, use.requests) for use in uses)
    shared.tokens = Window((now - use.tick / _TICKS_PER_SECOND, use.tokens) for use in uses)
    return shared
