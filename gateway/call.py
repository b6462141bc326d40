"""One HTTP request's use of a model: the one admission path and the one accounting path."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from typing import Annotated

from fastapi import Depends, Request

from backends import base
from backends.base import Embed, Event, Generate, Task, Usage
from backends.errors import BackendError
from gateway.catalog import Catalog, ServedModel
from gateway.errors import unavailable

log = logging.getLogger(__name__)


class Job:
    """A backend's events for one request, in order."""

    def __init__(self) -> None:
        self.number = 0
        self.last: Event | None = None
        self.on_done: Callable[[], None] | None = None
        self._events: asyncio.Queue[Event] = asyncio.Queue()

    def deliver(self, event: Event) -> None:
        if event.deltas or event.done:
            self._events.put_nowait(event)
        if event.done:
            self.last = event
            if self.on_done:
                self.on_done()

    async def next(self, timeout: float | None = None) -> Event | None:
        """None if nothing came in time."""
        try:
            async with asyncio.timeout(timeout):
                event = await self._events.get()
        except TimeoutError:
            return None
        if event.error is not None:
            raise BackendError(event.error)
        return event


class Call:
    def __init__(self, request: Request) -> None:
        self._catalog: Catalog = request.app.state.catalog
        self.heartbeat: float = request.app.state.settings.heartbeat_seconds
        self.request_id: str = request.state.request_id
        self.model: ServedModel
        self._route = request.scope["path"]
        self._admitted = False
        self._job: Job | None = None
        self._counts = False

    def admit(self, name: str | None, task: Task | None = None) -> ServedModel:
        """Take a place in the model's queue, before any work is spent on the request."""
        model = self._catalog.find(name, task)
        if model.in_flight >= model.info.max_running + model.settings.max_queue:
            message = (
                f"The model {model.name!r} has {model.in_flight} requests, all that it queues."
            )
            raise unavailable(f"{message} Try again shortly.", "queue_full")
        model.in_flight += 1
        self.model, self._admitted = model, True
        return model

    async def start(self, request: base.Request) -> Job:
        job = Job()
        job.number = await self.model.backend.submit(request, job.deliver)
        self._job, self._counts = job, isinstance(request, Generate | Embed)
        return job

    async def run(self, request: base.Request) -> Event:
        """For a request that is answered in one event."""
        event = await (await self.start(request)).next()
        assert event is not None
        return event

    def close(self) -> None:
        """The reply has been sent, or the client has gone."""
        if self._job is not None and self._job.last is None:
            self._job.on_done = lambda: self._settle("cancelled")
            self.model.backend.cancel(self._job.number)
        elif self._admitted:
            self._settle("ok")

    def _settle(self, outcome: str) -> None:
        self.model.in_flight -= 1
        if self._counts and self._job is not None and (last := self._job.last) is not None:
            self._record("failed" if last.error else outcome, last.usage)

    def _record(self, outcome: str, usage: Usage) -> None:
        seconds = usage.queue_seconds + usage.prompt_seconds + usage.generation_seconds
        log.info(
            "%s %s model=%s outcome=%s prompt=%d cached=%d completion=%d seconds=%.2f",
            *(self.request_id, self._route, self.model.name, outcome),
            *(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens, seconds),
        )


async def _open_call(request: Request) -> AsyncIterator[Call]:
    call = Call(request)
    try:
        yield call
    finally:
        call.close()


async def _catalog(request: Request) -> Catalog:
    catalog: Catalog = request.app.state.catalog
    return catalog


# The request scope lasts until the last byte of a stream has been sent.
CurrentCall = Annotated[Call, Depends(_open_call, scope="request")]
CurrentCatalog = Annotated[Catalog, Depends(_catalog)]
