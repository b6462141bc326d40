"""The server's view of the store: who holds which key, and a way to query it."""

import asyncio
import hmac
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from typing import Any, TypeVar

from sqlalchemy import Connection

from gateway.accounts.keys import ANONYMOUS, SERVER_KEY, digest
from gateway.accounts.ledger_writer import LedgerWriter
from gateway.accounts.limits import Account, unauthorized
from gateway.accounts.shared_limits import SharedLimits
from gateway.errors import store_unavailable
from gateway.store.database import Store, StoreError
from schemas.keys import Key

T = TypeVar("T")


class AccountRegistry:
    def __init__(self, store: Store, server_secret: str | None) -> None:
        # Once false it stays so, whatever happens to the store.
        self.is_open = server_secret is None
        self.store = store
        self._server_digest = digest(server_secret) if server_secret else ""
        self._keys: dict[str, Key] = {}
        self._accounts: dict[str, Account] = {}
        # Threads of their own, so that a long report holds up no prompt and no revocation.
        self._readers, self._writer = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
        self._long_jobs = ThreadPoolExecutor(4)
        self.shared_limits = SharedLimits(store) if store.is_shared else None
        self.ledger = LedgerWriter(store, self._take_keys)

    def identify(self, secret: str) -> Account:
        if self.is_open:
            return self._account(ANONYMOUS)
        # Only digests are compared, so the time taken says nothing of any secret.
        given = digest(secret)
        key = self._keys.get(given)
        if hmac.compare_digest(given, self._server_digest):
            key = SERVER_KEY
        if key is None:
            problem = "The API key is wrong" if secret else "No API key was sent"
            raise unauthorized(f"{problem}. Send your key as `Authorization: Bearer KEY`.")
        return self._account(key)

    def account_of(self, key_id: str) -> Account | None:
        if key_id in self._accounts:
            return self._accounts[key_id]
        known = (ANONYMOUS, SERVER_KEY, *self._keys.values())
        return next((self._account(key) for key in known if key.id == key_id), None)

    async def write(self, action: Callable[..., T], *arguments: Any) -> T:
        """As `read`, in a transaction."""
        return await _run(self._writer, self.store.writing, action, *arguments)

    async def in_steps(self, work: Callable[..., T], *arguments: Any) -> T:
        """For long work that has its own transactions. It takes the store, then the arguments."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._long_jobs, work, self.store, *arguments)

    async def read(self, query: Callable[..., T], *arguments: Any) -> T:
        """`query` takes a connection, then the arguments."""
        return await _run(self._readers, self.store.reading, query, *arguments)

    async def change(self, action: Callable[..., T], *arguments: Any) -> T:
        """As `write`, for keys. The change is in force when this returns."""
        result = await self.write(action, *arguments)
        await self.refresh()
        return result

    async def refresh(self) -> None:
        """If the keys cannot be read now, the next poll tries again."""
        with suppress(StoreError):
            await asyncio.shield(self.ledger.refresh())

    def _account(self, key: Key) -> Account:
        if key.id not in self._accounts:
            self._accounts[key.id] = Account(key, self.ledger.spent_in)
        return self._accounts[key.id]

    def _take_keys(self, keys: dict[str, Key]) -> None:
        self._keys = keys
        self.is_open = self.is_open and not keys
        for key in keys.values():
            if key.id in self._accounts:
                self._accounts[key.id].update(key)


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
        raise store_unavailable(error) from error
