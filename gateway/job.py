"""A backend's events for one request, in order."""

import asyncio
from collections.abc import Callable

from backends.base import Backend, Event, Request, Usage
from backends.errors import BackendError


class Job:
    def __init__(self, backend: Backend, on_usage: Callable[[Usage], None] | None = None) -> None:
        self._backend = backend
        self._on_usage = on_usage
        self._number: int | None = None
        self._done = asyncio.Event()
        self._events: asyncio.Queue[Event] = asyncio.Queue()

    async def submit(self, request: Request) -> None:
        self._number = await self._backend.submit(request, self._deliver)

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

    async def stop(self) -> None:
        """Cancel it if it still runs, and wait for its last count."""
        if self._number is not None and not self._done.is_set():
            self._backend.cancel(self._number)
            await self._done.wait()

    def _deliver(self, event: Event) -> None:
        if self._on_usage:
            self._on_usage(event.usage)
        if event.deltas or event.done:
            self._events.put_nowait(event)
        if event.done:
            self._done.set()
