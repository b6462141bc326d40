"""One HTTP request's use of a model: the one admission path and the one accounting path."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Annotated, TypeVar

from fastapi import Depends, Request

from backends import base
from backends.base import Delta, Embed, Event, Generate, Score, Task, Usage
from backends.errors import BackendError
from gateway.accounts.lease import QuotaLease
from gateway.accounts.ledger import IN_BATCH, Entry
from gateway.accounts.registry import AccountRegistry
from gateway.errors import APIError, unavailable
from gateway.inference.context import Outcome, Work, visit_of
from gateway.models.catalog import Catalog, Target
from gateway.models.job import Job
from gateway.models.served import ServedModel
from gateway.settings import ServerSettings

log = logging.getLogger(__name__)

T = TypeVar("T")
_SMALL_BODY_BYTES = 8192


class Call:
    def __init__(self, request: Request) -> None:
        self.visit = visit_of(request.scope)
        assert self.visit.account is not None
        self.account = self.visit.account
        self.catalog: Catalog = request.app.state.catalog
        self.settings: ServerSettings = request.app.state.settings
        self.model: ServedModel
        self.work: Work
        # A task that reads the events in the handler's place, and what counts any that are left.
        self.reader: asyncio.Task[None] | None = None
        self.read_leftovers: Callable[[list[Delta]], object] | None = None
        self.accounts: AccountRegistry = request.app.state.accounts
        self._ledger = self.accounts.ledger
        self._in_batch = self.visit.recorder is not None
        self._id = self.visit.id + (f"-{self.visit.rows + 1}" if self.visit.rows else "")
        self.ticket = QuotaLease(
            self.account, self.accounts.shared_limits, self._id, not self._in_batch
        )
        # Runs first when the handler has ended, and may bring `work.usage` up to date.
        self.on_close: Callable[[], Awaitable[None]] | None = None
        self._outcome: Outcome | None = None
        self._target: Target
        self._held = ExitStack()
        self._job: Job | None = None
        self._is_admitted = False
        self._user = ""

    @property
    def scope(self) -> str:
        """Whose cached work this call may use."""
        return "" if self.settings.share_prefix_cache else self.account.key.id

    async def admit(
        self, name: str | None, task: Task | None = None, user: str = ""
    ) -> ServedModel:
        """Pass the key's limits and take a place in the queue, before any work is spent."""
        allowed = self.account.key.models
        target = self.catalog.find(name, allowed, task)
        if target.model.upstream:
            message = (
                f"Another server runs the model {target.id!r}, and this route is not passed on."
            )
            raise APIError(message, param="model", code="unsupported_parameter")
        self.catalog.check_task(target, task, allowed)
        await self.enter(name, target, user)
        await self._load(target)
        self.catalog.check_task(target, task, allowed)
        return self.model

    async def enter(self, name: str | None, target: Target, user: str) -> None:
        """The part of `admit` that a model on another server has too."""
        visit, queue, owner = self.visit, target.model.queue, self.account.key.id
        self._target, self._user, is_new = target, user, not visit.admissions
        visit.asked_model, visit.model, visit.base_model = name, target.id, target.model.name
        self._ledger.check_writable()
        self.ticket.check(is_new=is_new)
        if not self._in_batch:
            if not queue.enter(owner):
                state = f"The model {target.id!r} has {queue.total} requests, all that it queues"
                raise unavailable(f"{state}. Try again shortly.", "queue_full")
            self._held.callback(queue.leave, owner)
        self._held.callback(self.ticket.leave)
        self._is_admitted, visit.cleanup = True, self.close
        visit.admissions += 1
        await self.ticket.enter(is_new=is_new)

    async def prepare(self, work: Callable[[], T], *, is_simple: bool) -> T:
        """On a thread, unless the request is so small and simple that the thread costs more."""
        if is_simple and self.visit.body_bytes <= _SMALL_BODY_BYTES:
            return work()
        return await asyncio.to_thread(work)

    async def ask(self, request: base.Request) -> Event:
        """For a request that is not billed, and is answered in one event."""
        self._job = Job(self.model.backend)
        await self._job.submit(request)
        event = await self._job.next()
        assert event is not None
        return event

    async def start(self, request: Generate | Score | Embed) -> None:
        request = replace(request, owner=self.account.key.id)
        if not isinstance(request, Embed):
            adapter = self._target.adapter.spec if self._target.adapter else None
            request = replace(request, scope=self.scope, adapter=adapter)
        if isinstance(request, Generate):
            request = await self._within_budget(request)
            request = replace(request, remember_draws=self.settings.remember_draws)
        else:
            tokens = sum(map(len, request.inputs))
            await self.ticket.reserve(tokens, tokens, tokens)
        if not isinstance(request, Score):
            request = replace(request, background=self._in_batch)
        self._ledger.check_writable()
        self.work = Work(self.model.info.task, request, lead_seconds=self.visit.seconds)
        self._job = Job(self.model.backend, self._count)
        await self._job.submit(request)
        self.visit.work = self.work

    async def next(self, timeout: float | None = None) -> Event | None:
        """The started request's next event. After the last, `settle` before replying."""
        assert self._job is not None
        try:
            return await self._job.next(timeout)
        except BackendError:
            with suppress(APIError):
                await self.settle("failed")
            raise

    def stop(self) -> None:
        if self._job is not None:
            self._job.cancel()

    async def settle(self, outcome: Outcome = "ok") -> None:
        """Give back what the call holds, and return once the ledger has what it used."""
        self._outcome = self._outcome or outcome
        if not self._in_batch:
            await self._record(self._outcome)

    async def _record(self, outcome: Outcome) -> None:
        if not self._is_admitted:
            return
        self._is_admitted = False
        self._held.close()
        work = self.visit.work
        try:
            if work:
                work.outcome = outcome
                self.visit.rows += 1
                # This counts the tokens as spent before any request that waits for them can run.
                await (self.visit.recorder or self._ledger.record)(self._entry(work))
        except APIError:
            assert work is not None
            work.outcome = "failed" if outcome == "ok" else outcome
            raise
        finally:
            self.ticket.end(has_entry=work is not None)

    async def _load(self, target: Target) -> None:
        if adapter := target.adapter:
            adapter.hold()
            self._held.callback(adapter.release)
        try:
            self.model = await target.model.acquire()
            self._held.callback(target.model.release)
            if adapter:
                await self.model.load_adapter(adapter.spec)
        except BackendError as error:
            if adapter:
                log.error("cannot load the adapter %r: %s", adapter.name, error)
            # The cause may name the server's files.
            cause = f": {error}" if self.visit.is_admin else "; the server's log says why"
            raise unavailable(f"The model {target.id!r} cannot be loaded{cause}.") from error

    async def _within_budget(self, request: Generate) -> Generate:
        prompt, choices = sum(map(len, request.prompts)), len(request.prompts) * request.n
        context = self.model.info.context
        longest = context if request.max_tokens is None else request.max_tokens
        if request.anchor is None:
            longest = min(longest, context - min(map(len, request.prompts)))
        least, most = prompt + choices * min(1, longest), prompt + choices * longest
        if (granted := await self.ticket.reserve(prompt, least, most)) == most:
            return request
        return replace(request, max_tokens=(granted - prompt) // choices)

    def _count(self, usage: Usage) -> None:
        self.ticket.count_written(usage.completion_tokens - self.work.usage.completion_tokens)
        self.work.usage = usage

    async def close(self) -> None:
        """The handler has ended. If it has not settled, it failed or its client went."""
        if self.reader is not None:
            self.reader.cancel()
        if self.on_close and self._is_admitted:
            await self.on_close()
        if self._job is not None and self._is_admitted:
            await self._job.stop()
            if self.read_leftovers:
                self.read_leftovers(self._job.unread())
        self.reader = self.read_leftovers = self.on_close = None
        with suppress(APIError):
            await self._record(self._outcome or ("failed" if self.visit.error else "cancelled"))

    def _entry(self, work: Work) -> Entry:
        usage = work.usage
        return Entry(
            id=self._id,
            ended_at=int(time.time()),
            task=IN_BATCH * self._in_batch + work.task,
            key_id=self.account.key.id,
            model=self._target.id,
            end_user=self._user,
            route=self.visit.route,
            outcome=work.outcome,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            completion_tokens=usage.completion_tokens,
            reasoning_tokens=work.reasoning_tokens,
            queue_ms=usage.queue_seconds * 1000,
            prompt_ms=usage.prompt_seconds * 1000,
            generation_ms=usage.generation_seconds * 1000,
            total_ms=self.visit.seconds * 1000,
            estimated=work.is_estimated,
        )


async def _open_call(request: Request) -> Call:
    return Call(request)


CurrentCall = Annotated[Call, Depends(_open_call)]
