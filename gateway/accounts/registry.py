"""Who holds which key, with each key's account and the ledger that they all spend in."""

import asyncio
import hmac
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from gateway.accounts.keys import ANONYMOUS, SERVER_KEY, digest
from gateway.accounts.lease import QuotaLease
from gateway.accounts.ledger_writer import LedgerWriter
from gateway.accounts.limits import Account, unauthorized
from gateway.accounts.shared_limits import SharedLimits
from gateway.errors import StoreError
from gateway.store.database import Store
from gateway.store.ids import new_id
from gateway.store.threaded import ThreadedStore
from schemas.keys import Key

T = TypeVar("T")


class AccountRegistry:
    def __init__(self, store: Store, server_secret: str | None) -> None:
        # Once false it stays so, whatever happens to the store.
        self.is_open = server_secret is None
        self.store = ThreadedStore(store)
        self._server_digest = digest(server_secret) if server_secret else ""
        self._keys: dict[str, Key] = {}
        self._accounts: dict[str, Account] = {}
        self.revoked: set[str] = set()
        # Hears of keys that any command or gateway revokes.
        self.on_revoked: Callable[[set[str]], None] = lambda _: None
        self.shared_limits = SharedLimits(store) if store.is_shared else None
        self.ledger = LedgerWriter(store, self._take_keys)

    def identify(self, secret: str, header: str = "Authorization: Bearer KEY") -> Account:
        """`header` shows a caller who has the wrong key where its API takes one."""
        if self.is_open:
            return self._account(ANONYMOUS)
        # Only digests are compared, so the time taken says nothing of any secret.
        given = digest(secret)
        key = self._keys.get(given)
        if hmac.compare_digest(given, self._server_digest):
            key = SERVER_KEY
        if key is None:
            problem = "The API key is wrong" if secret else "No API key was sent"
            raise unauthorized(f"{problem}. Send your key as `{header}`.")
        return self._account(key)

    def account_of(self, key_id: str) -> Account | None:
        if key_id in self._accounts:
            return self._accounts[key_id]
        known = (ANONYMOUS, SERVER_KEY, *self._keys.values())
        return next((self._account(key) for key in known if key.id == key_id), None)

    @asynccontextmanager
    async def admitted(self, account: Account) -> AsyncIterator[None]:
        """Holds a request that reaches no model, such as an upload, to its key's limits."""
        lease = QuotaLease(account, self.shared_limits, new_id("req_"), is_live=True)
        lease.check(is_new=True)
        try:
            await lease.enter(is_new=True)
            yield
        finally:
            lease.leave()
            lease.end(has_entry=False)

    async def change(self, action: Callable[..., T], *arguments: Any) -> T:
        """Writes to the keys. The change is in force when this returns."""
        result = await self.store.write(action, *arguments)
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
        before, self.revoked = self.revoked, {key.id for key in keys.values() if key.revoked_at}
        if self.revoked - before:
            self.on_revoked(self.revoked - before)
        for key in keys.values():
            if key.id in self._accounts:
                self._accounts[key.id].update(key)
