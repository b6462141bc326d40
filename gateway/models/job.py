"""A backend's events for one request, in order."""

import asyncio
from collections import deque
from collections.abc import Callable

from backends.base import Backend, Delta, Event, Request, Usage
from backends.errors import BackendError, RequestError


class Job:
    def __init__(self, backend: Backend, on_usage: Callable[[Usage], None] | None = None) -> None:
        self._backend = backend
        self._on_usage = on_usage
        self._number: int | None = None
        self._is_done = False
        self._events: deque[Event] = deque()
        self._news = asyncio.Event()

    async def submit(self, request: Request) -> None:
        self._number = await self._backend.submit(request, self._deliver)

    async def next(self) -> Event:
        while not self._events:
            self._news.clear()
            await self._news.wait()
        if (event := self._events.popleft()).error is not None:
            raise (RequestError if event.fault == "request" else BackendError)(event.error)
        return event

    async def stop(self) -> list[Delta]:
        """Cancels it if it still runs, waits for its last count, and returns what is unread."""
        if self._number is not None and not self._is_done:
            self._backend.cancel(self._number)
            while not self._is_done:
                self._news.clear()
                await self._news.wait()
        events, self._events = self._events, deque()
        return [delta for event in events for delta in event.deltas]

    def _deliver(self, event: Event) -> None:
        if self._on_usage:
            self._on_usage(event.usage)
        if event.has_output or event.done:
            self._events.append(event)
            self._is_done = event.done
            self._news.set()
