"""A backend's events for one request, in order."""

import asyncio
from collections import deque
from collections.abc import Callable

from backends.base import Backend, Delta, Event, Request, Usage
from backends.errors import BackendError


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

    async def next(self, timeout: float | None = None) -> Event | None:
        """None if nothing came in time."""
        if not self._events:
            self._news.clear()
            loop = asyncio.get_running_loop()
            timer = None if timeout is None else loop.call_later(timeout, self._news.set)
            await self._news.wait()
            if timer:
                timer.cancel()
        event = self._events.popleft() if self._events else None
        if event and event.error is not None:
            raise BackendError(event.error)
        return event

    def cancel(self) -> None:
        if self._number is not None and not self._is_done:
            self._backend.cancel(self._number)

    async def stop(self) -> None:
        """Cancel it if it still runs, and wait for its last count."""
        self.cancel()
        while self._number is not None and not self._is_done:
            self._news.clear()
            await self._news.wait()

    def unread(self) -> list[Delta]:
        return [delta for event in self._events for delta in event.deltas]

    def _deliver(self, event: Event) -> None:
        if self._on_usage:
            self._on_usage(event.usage)
        if event.deltas or event.done:
            self._events.append(event)
            self._is_done = event.done
            self._news.set()
