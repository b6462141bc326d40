"""One HTTP request's use of a model: the one admission path and the one accounting path."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, TypeVar

from fastapi import Depends, Request

from backends import base
from backends.base import Embed, Event, Generate, Task, Usage
from backends.errors import BackendError
from gateway.accounts.bookkeeper import Bookkeeper
from gateway.accounts.ledger import Entry
from gateway.catalog import Catalog, ServedModel
from gateway.errors import APIError, unavailable
from gateway.job import Job
from gateway.operations.visit import Outcome, Work, visit_of
from gateway.settings import ServerSettings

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
        self._bookkeeper: Bookkeeper = request.app.state.directory.bookkeeper
        self._job: Job | None = None
        self._is_admitted = False
        self._user = ""
        self._reserved = 0

    @property
    def scope(self) -> str:
        """Whose cached work this call may use."""
        return "" if self.settings.share_prefix_cache else self.account.key.id

    def find(self, name: str | None, task: Task | None = None) -> ServedModel:
        return self.catalog.find(name, task, self.account.key.models)

    def admit(self, name: str | None, task: Task | None = None, user: str = "") -> ServedModel:
        """Pass the key's limits and take a place in the queue, before any work is spent."""
        self.model = model = self.find(name, task)
        self.visit.asked_model, self.visit.model = name, model.name
        self._bookkeeper.check_writable()
        self.account.check_entry()
        if not model.queue.enter(self.account.key.id):
            state = f"The model {model.name!r} has {model.queue.total} requests, all that it queues"
            raise unavailable(f"{state}. Try again shortly.", "queue_full")
        self.account.enter()
        self._is_admitted, self._user, self.visit.cleanup = True, user, self._close
        return model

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

    async def start(self, request: Generate | Embed) -> None:
        owner = self.account.key.id
        if isinstance(request, Generate):
            request = await self._within_budget(replace(request, owner=owner, scope=self.scope))
        else:
            request, tokens = replace(request, owner=owner), sum(map(len, request.inputs))
            self._reserved = await self.account.reserve(tokens, tokens, tokens)
        self._bookkeeper.check_writable()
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

    async def settle(self, outcome: Outcome = "ok") -> None:
        """Give back what the call holds, and return once the ledger has what it used."""
        if not self._is_admitted:
            return
        self._is_admitted = False
        self.model.queue.leave(self.account.key.id)
        self.account.leave(self._reserved)
        if work := self.visit.work:
            work.outcome = outcome
            try:
                # This counts the tokens as spent before any request that waits for them can run.
                await self._bookkeeper.record(self._entry(work))
            except APIError:
                work.outcome = "failed" if outcome == "ok" else outcome
                raise

    async def _within_budget(self, request: Generate) -> Generate:
        prompt, choices = sum(map(len, request.prompts)), len(request.prompts) * request.n
        longest = self.model.info.context - min(map(len, request.prompts))
        if request.max_tokens is not None:
            longest = min(longest, request.max_tokens)
        least, most = prompt + choices * min(1, longest), prompt + choices * longest
        self._reserved = await self.account.reserve(prompt, least, most)
        if self._reserved == most:
            return request
        return replace(request, max_tokens=(self._reserved - prompt) // choices)

    def _count(self, usage: Usage) -> None:
        self.account.tokens.add(usage.completion_tokens - self.work.usage.completion_tokens)
        self.work.usage = usage

    async def _close(self) -> None:
        """The handler has ended. If it has not settled, it failed or its client went."""
        if self._job is not None:
            await self._job.stop()
        with suppress(APIError):
            await self.settle("failed" if self.visit.error else "cancelled")

    def _entry(self, work: Work) -> Entry:
        usage = work.usage
        return Entry(
            id=self.visit.id,
            ended_at=int(time.time()),
            task=work.task,
            key_id=self.account.key.id,
            model=self.model.name,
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
        )


async def _open_call(request: Request) -> Call:
    return Call(request)


CurrentCall = Annotated[Call, Depends(_open_call)]
