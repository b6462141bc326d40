"""One request's try at one model: the one path for admission, and the one for accounting."""

import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from backends.base import Task, Usage
from backends.errors import BackendError
from gateway.accounts.lease import QuotaLease
from gateway.accounts.ledger import IN_BATCH, Entry
from gateway.accounts.registry import AccountRegistry
from gateway.constraints.budget import Budget
from gateway.errors import GatewayError, unavailable
from gateway.inference.context import Outcome, RequestContext, Work
from gateway.inference.misses.history import PromptHistory
from gateway.inference.preparation import Preparation
from gateway.models.catalog import Catalog, Target
from gateway.models.served import ServedModel

log = logging.getLogger(__name__)

T = TypeVar("T")
_SMALL_BODY_BYTES = 8192


class Attempt:
    def __init__(
        self,
        context: RequestContext,
        catalog: Catalog,
        accounts: AccountRegistry,
        prompts: PromptHistory,
        earlier: "Attempt | None" = None,
    ) -> None:
        """`earlier` is the same request's try at another model, which has counted it already."""
        assert context.account is not None
        self.context, self.catalog, self.key = context, catalog, context.account.key
        self.settings, self.store = catalog.machine.settings, accounts.store
        self.prompts = prompts
        self.in_batch = context.recorder is not None
        self._id = context.id + (f"-{context.rows + 1}" if context.rows else "")
        self.lease = QuotaLease(
            context.account, accounts.shared_limits, self._id, not self.in_batch
        )
        self.lease.is_rated = bool(earlier and earlier.lease.is_rated)
        self._ledger = accounts.ledger
        self._preparation: Preparation = (
            earlier._preparation
            if earlier
            else Preparation(context.account, catalog, self.in_batch)
        )
        self._held = ExitStack()
        self._stop_work: Callable[[], Awaitable[None]] | None = None
        self._outcome: Outcome | None = None
        self._is_admitted = False
        self._user = ""

    def find(self, name: str | None, task: Task | None = None) -> Target:
        return self.catalog.find(name, self.key.models, task)

    def is_upstream(self, name: str) -> bool:
        return self.catalog.is_upstream(name, self.key.models)

    async def prepare(self, work: Callable[[], T], *, is_simple: bool = True) -> T:
        """On a thread, unless the request is so small and simple that the thread costs more."""
        if is_simple and self.context.body_bytes <= _SMALL_BODY_BYTES:
            return work()
        return await self._preparation.run(work)

    async def encode(self, work: Callable[[], T]) -> T:
        """As `prepare`, for a large reply. That has been paid for, so no budget refuses it."""
        return await self._preparation.run(work, Budget(self._preparation.has_company, math.inf))

    async def admit(
        self, name: str | None, target: Target, user: str, stop_work: Callable[[], Awaitable[None]]
    ) -> None:
        """Passes the key's limits and takes a place in the model's queue.

        If the request ends before it has settled, `stop_work` ends its work and counts it.
        """
        context, queue, is_new = self.context, target.model.queue, not self.context.admissions
        context.asked_model, context.model, context.base_model = name, target.id, target.model.name
        self._ledger.check_writable()
        self.lease.check(is_new=is_new)
        if not self.in_batch:
            if not queue.enter(self.key.id):
                state = f"The model {target.id!r} has {queue.total} requests, all that it queues"
                raise unavailable(f"{state}. Try again shortly.", "queue_full")
            self._held.callback(queue.leave, self.key.id)
        self._held.callback(self.lease.leave)
        self._is_admitted, self._user, self._stop_work = True, user, stop_work
        context.stop, self._preparation.is_counted = self.close, True
        context.admissions += 1
        await self.lease.enter(is_new=is_new)

    async def load(self, target: Target) -> ServedModel:
        """The model and any adapter then stay in memory until the attempt ends."""
        if adapter := target.adapter:
            adapter.hold()
            self._held.callback(adapter.release)
        began = time.monotonic()
        try:
            served = await target.model.acquire()
            self._held.callback(target.model.release)
            if adapter:
                await served.load_adapter(adapter.spec)
        except BackendError as error:
            if adapter:
                log.error("cannot load the adapter %r: %s", adapter.name, error)
            # The cause may name the server's files.
            cause = f": {error}" if self.context.is_admin else "; the server's log says why"
            raise unavailable(f"The model {target.id!r} cannot be loaded{cause}.") from error
        finally:
            self.context.load_seconds += time.monotonic() - began
        return served

    def begin(self, task: Task, request: Any = None) -> Work:
        """From here on the attempt gets a row in the ledger, unless it is waived."""
        self._ledger.check_writable()
        self.context.work = Work(task, request, lead_seconds=self.context.seconds)
        return self.context.work

    def waive(self) -> None:
        """The model never took the work, and the caller has had nothing."""
        self.context.work = None

    def count(self, usage: Usage) -> None:
        """`usage` is the running total."""
        if work := self.context.work:
            self.lease.count_written(usage.completion_tokens - work.usage.completion_tokens)
            work.usage = usage

    async def settle(self, outcome: Outcome = "ok") -> None:
        """Gives back what the attempt holds, and returns once the ledger has what it used."""
        self._outcome = self._outcome or outcome
        if not self.in_batch:
            await self._record(self._outcome)

    async def close(self) -> None:
        """If it has not settled, it failed or its client went."""
        if self._stop_work and self._is_admitted:
            await self._stop_work()
        self._stop_work = None
        with suppress(GatewayError):
            await self._record(self._outcome or ("failed" if self.context.error else "cancelled"))

    async def _record(self, outcome: Outcome) -> None:
        if not self._is_admitted:
            return
        self._is_admitted = False
        self._held.close()
        work = self.context.work
        try:
            if work:
                work.outcome = outcome
                # A prompt that got no token may not have been read to its end.
                if work.precedent and work.usage.completion_tokens:
                    self.prompts.add(self.key.id, self.context.model or "", work.precedent.prompt)
                self.context.rows += 1
                # This counts the tokens as spent before any request that waits for them can run.
                await (self.context.recorder or self._ledger.record)(self._entry(work))
        except GatewayError:
            assert work is not None
            work.outcome = "failed" if outcome == "ok" else outcome
            raise
        finally:
            self.lease.end(has_entry=work is not None)

    def _entry(self, work: Work) -> Entry:
        usage = work.usage
        return Entry(
            id=self._id,
            ended_at=int(time.time()),
            task=IN_BATCH * self.in_batch + work.task,
            key_id=self.key.id,
            model=self.context.model or "",
            end_user=self._user,
            route=self.context.route,
            outcome=work.outcome,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            completion_tokens=usage.completion_tokens,
            reasoning_tokens=work.reasoning_tokens,
            queue_ms=usage.queue_seconds * 1000,
            prompt_ms=usage.prompt_seconds * 1000,
            generation_ms=usage.generation_seconds * 1000,
            total_ms=self.context.seconds * 1000,
            estimated=work.is_estimated,
            audio_seconds=usage.audio_seconds,
            characters=usage.characters,
        )
