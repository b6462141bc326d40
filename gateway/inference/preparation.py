"""Runs the work that grows with a request on its key's own thread, within the request's budget."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from backends.system.lanes import Lanes
from gateway.accounts.limits import Account
from gateway.constraints.budget import Budget
from gateway.models.catalog import Catalog

T = TypeVar("T")
# Runs work off the event loop.
Prepare = Callable[[Callable[[], Any]], Awaitable[Any]]

# Many people may share a key. But more threads would take the interpreter from the other keys.
_lanes = Lanes(width=2)


class Preparation:
    def __init__(self, account: Account, catalog: Catalog, in_batch: bool) -> None:
        self._account, self._in_batch = account, in_batch
        self.has_company = lambda: catalog.serves_other_than(account.key.id)
        self._budget = Budget(self.has_company)
        # True once the request has been admitted, and so counts as running anyway.
        self.is_counted = in_batch

    async def run(self, work: Callable[[], T], budget: Budget | None = None) -> T:
        account, budget, future = self._account, budget or self._budget, Future[T]()
        if counts := not self.is_counted:
            account.check_entry()
            account.running += 1

        def task() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(budget.spend_on(work))
                except BaseException as error:
                    future.set_exception(error)

        # A key's batch must not hold up its own live requests.
        _lanes.submit(account.key.id + " batch" * self._in_batch, task)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            # It keeps its place among the key's requests until its thread has let go of it.
            budget.is_abandoned = True
            if not future.cancel():
                with suppress(Exception):
                    await asyncio.wrap_future(future)
            raise
        finally:
            account.running -= counts
