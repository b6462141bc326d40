"""One configured model's comings and goings: loading on demand, and unloading."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from backends.artifacts.progress import Progress
from backends.base import Backend, ModelInfo
from backends.errors import LoadError
from backends.planning.room import Room
from backends.process.replicas.group import Replicas
from backends.process.worker import Worker
from gateway.models.placement import new_backend
from gateway.models.queue import Queue
from gateway.models.served import ServedModel
from gateway.settings import ModelSettings

if TYPE_CHECKING:
    from gateway.models.machine import Machine
    from gateway.models.upstream import Upstream

log = logging.getLogger(__name__)

# After a failed load, requests get its error for a while, and for twice as long after the next:
# each try may unload other models.
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 5.0, 600.0
_USUAL_MAX_RUNNING = 64
# The catalog keeps these, since they do not change what a model does.
_NAMES = {"aliases", "adapters"}


class NoRoomError(LoadError):
    """Nothing is wrong with the model: others were busy in the memory that it needs."""


def are_alike(one: ModelSettings, other: ModelSettings) -> bool:
    return one.model_dump(exclude=_NAMES) == other.model_dump(exclude=_NAMES)


def need_one_worker(one: ModelSettings, other: ModelSettings) -> bool:
    """True if they differ only in what the gateway does."""
    placements = [(each.replicas, each.routing, each.gpus) for each in (one, other)]
    return one.for_backend() == other.for_backend() and placements[0] == placements[1]


class ManagedModel:
    def __init__(self, name: str, settings: ModelSettings, machine: "Machine") -> None:
        self.name = name
        self.settings = settings
        # Those of its settings, and its copies.
        self.aliases = settings.aliases
        self.created = int(time.time())
        self.queue = Queue((settings.max_running or _USUAL_MAX_RUNNING) + settings.max_queue)
        self.served: ServedModel | None = None
        # From the last load, so it outlasts an unloading.
        self.info: ModelInfo | None = None
        self.failure: LoadError | None = None
        # Those who use it, or wait for a load that has begun. While there are any, it stays.
        self.users = 0
        self.last_used = 0.0
        self.restarts_before = 0
        self.on_progress: Callable[[Progress], None] | None = None
        self._machine = machine
        self._retry_at = self._retry_seconds = 0.0
        self._loading: asyncio.Task[None] | None = None
        self._unloading: asyncio.Task[None] | None = None
        self._idle_timer: asyncio.TimerHandle | None = None
        self._holds = 0
        # Stands in for `idle_timeout` until the next request.
        self._kept_for: float | None = None
        self.is_closed = False
        self.upstream: Upstream | None = None
        if settings.is_upstream:
            # Only a server that has one pays for importing an HTTP client.
            from gateway.models import upstream

            self.upstream = upstream.Upstream(name, settings)

    @property
    def state(self) -> str:
        if self.upstream:
            return "ready"
        if self._unloading or (self.served and self._holds):
            return "unloading"
        if self.served:
            return self.served.backend.state
        return "loading" if self._loading else "failed" if self.failure else "unloaded"

    @property
    def replicas(self) -> list[str]:
        """The state of each, if it has several."""
        backend = self.served and self.served.backend
        return [each.state for each in backend.members] if isinstance(backend, Replicas) else []

    @property
    def places(self) -> int:
        """How many requests it can run at once."""
        return self.queue.capacity - self.settings.max_queue

    @property
    def requests(self) -> int:
        """Its users, without the load that counts as one."""
        return self.users - bool(self._loading)

    @property
    def memory_bytes(self) -> int:
        return self.info.memory_bytes if self.info and (self.served or self._unloading) else 0

    @property
    def seconds_left(self) -> float:
        """Until it is unloaded, if no new request comes. It may be infinite."""
        usual = self.settings.idle_timeout or math.inf
        idled = 0 if self.users else time.monotonic() - self.last_used
        return (usual if self._kept_for is None else self._kept_for) - idled

    @property
    def home(self) -> Path:
        return self._machine.settings.home

    def room(self, *, may_evict: bool = False) -> Room:
        return self._machine.room(self, may_evict=may_evict)

    async def acquire(self, *, at_once: bool = False) -> ServedModel:
        """Loads it if need be, or raises LoadError. `at_once` does not let a failure cool."""
        if self.upstream:
            raise LoadError("another server runs it")
        while self._holds or self._unloading:
            await self._machine.next_change()
        return await self._acquire_now(at_once)

    async def _acquire_now(self, at_once: bool) -> ServedModel:
        self.users, self._kept_for = self.users + 1, None
        if self._idle_timer:
            self._idle_timer.cancel()
        try:
            if self.served is None:
                await self._wait_for_load(at_once)
        except BaseException:
            self.release()
            raise
        self._machine.share_cores()
        assert self.served is not None
        return self.served

    def release(self) -> None:
        self.users -= 1
        self.last_used = time.monotonic()
        if not self.users:
            self._machine.announce_change()
            self._start_idling()

    def keep_for(self, seconds: float) -> None:
        self._kept_for = seconds
        if not self.users:
            self._start_idling()

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """New requests wait meanwhile, so that a busy model does fall idle."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
            self._machine.announce_change()

    def unload(self) -> "asyncio.Future[None]":
        """It must have no users. The result says when its memory is free."""
        if self._unloading is None:
            served, self.served = self.served, None
            self._unloading = asyncio.create_task(self._unload(served))
        return asyncio.shield(self._unloading)

    async def change(self, settings: ModelSettings) -> None:
        """If it needs a new worker, its running requests finish first and new ones wait.

        Raises LoadError or, if it stays busy, TimeoutError. It then goes on as it was.
        """
        if need_one_worker(self.settings, settings):
            while self._loading:
                await asyncio.wait([self._loading])
            self._keep_worker(settings)
            return
        with self.held_back():
            await self._machine.wait_until_idle(self)
            old, was_sound, was_loaded = self.settings, not self.failure, bool(self.served)
            await self.unload()
            try:
                await self._begin_with(settings, load=was_loaded or settings.preload)
            except LoadError:
                if was_sound:
                    with suppress(LoadError):
                        await self._begin_with(old, load=was_loaded)
                raise

    async def _begin_with(self, settings: ModelSettings, *, load: bool) -> None:
        if self.is_closed:
            raise self.failure or LoadError("it was removed")
        self.settings, self.info, self.failure = settings, None, None
        self._retry_at = self._retry_seconds = 0.0
        if load:
            await self._acquire_now(at_once=True)
            self.release()

    def _keep_worker(self, settings: ModelSettings) -> None:
        """Running requests keep the ServedModel that they have, and so the old reply format."""
        if old := self.served:
            self.served = served = ServedModel(self.name, settings, old.backend, old.info)
            old.backend.on_restart = partial(self._after_restart, served)
        self.queue.capacity = self.places + settings.max_queue
        self.settings = settings
        if not self.users:
            self._start_idling()

    async def close(self, reason: str = "the server is shutting down") -> None:
        self.failure, self.is_closed = LoadError(reason), True
        if self._loading:
            self._loading.cancel()
            await asyncio.wait([self._loading])
        await self.unload()
        if self.upstream:
            await self.upstream.close()

    async def _wait_for_load(self, at_once: bool) -> None:
        is_due = at_once or time.monotonic() >= self._retry_at
        if self._loading is None and is_due and not self.is_closed:
            # An admin may have replaced the files, and with them its size.
            self.info = None if at_once and self.failure else self.info
            self._loading = asyncio.create_task(self._load())
            self.users += 1
            self._loading.add_done_callback(self._after_load)
        if self._loading:
            # Unlike awaiting it, this leaves it to the others if one client hangs up.
            await asyncio.wait([self._loading])
        if self.served is None:
            raise self.failure or LoadError("it was unloaded")

    async def _load(self) -> None:
        machine, backend = self._machine, None
        log.info("%s: loading %s", self.name, self.settings.source)
        try:
            backend = await new_backend(
                self.name, self.settings, machine.settings, machine.ray_address, self.room
            )
            for worker in backend.members if isinstance(backend, Replicas) else [backend]:
                if isinstance(worker, Worker):
                    worker.on_progress = self._hear_progress
            self.served = await self._start(backend)
            self.failure, self._retry_at, self._retry_seconds = None, 0.0, 0.0
        except Exception as error:
            if not isinstance(error, LoadError | OSError):
                log.exception("%s: loading failed in an unforeseen way", self.name)
            self.failure = (NoRoomError if isinstance(error, NoRoomError) else LoadError)(
                str(error)
            )
            if not isinstance(error, NoRoomError):
                longer = max(_FIRST_RETRY_SECONDS, 2 * self._retry_seconds)
                self._retry_seconds = min(longer, _LAST_RETRY_SECONDS)
                self._retry_at = time.monotonic() + self._retry_seconds
            if not self._machine.is_starting:
                log.error("%s: cannot load: %s", self.name, error)
        finally:
            if self.served is None and backend:
                await backend.close()

    async def _start(self, backend: Backend) -> ServedModel:
        async with self._machine.room_for(self, backend):
            self.info = info = await backend.start()
            served = ServedModel(self.name, self.settings, backend, info)
            backend.on_restart = partial(self._after_restart, served)
            served.warm_grammars(lambda: self.queue.total > 0)
        self.queue.capacity = served.info.max_running + self.settings.max_queue
        return served

    def _hear_progress(self, progress: Progress) -> None:
        if self.on_progress:
            self.on_progress(progress)

    def _after_restart(self, served: ServedModel, info: ModelInfo) -> None:
        self.info, self.queue.capacity = info, info.max_running + self.settings.max_queue
        served.describe(info)

    def _after_load(self, _: object) -> None:
        self._loading = None
        self.release()

    async def _unload(self, served: ServedModel | None) -> None:
        try:
            if served:
                self.restarts_before += served.backend.restarts
                await served.backend.close()
                log.info("%s: unloaded", self.name)
        finally:
            self._unloading = None
            self._machine.announce_change()

    def _start_idling(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        if self.served and (seconds := self.seconds_left) < math.inf:
            loop = asyncio.get_running_loop()
            self._idle_timer = loop.call_later(seconds, self.unload)
