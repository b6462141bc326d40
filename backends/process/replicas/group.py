"""A Backend made of several that run the same model."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from functools import partial
from itertools import count

from backends.base import (
    Adapter,
    DropAdapter,
    Event,
    Grammar,
    Inspect,
    Listener,
    Load,
    ModelInfo,
    Request,
    ShareCores,
)
from backends.errors import LoadError, UnavailableError
from backends.process.replicas.routing import Router, Work
from backends.process.worker import RESTART_PATIENCE_SECONDS, Worker

log = logging.getLogger(__name__)

# A request that itself kills workers must not go round them for ever. Two allow for a second
# replica on the node that has died.
MOST_RETRIES = 2
# Once one is ready, how long a start waits for the others. They join when they can.
_STRAGGLER_SECONDS = 30


@dataclass
class _Job:
    request: Request
    listener: Listener
    # The replica and its number for the job, or None between two tries.
    place: tuple[int, int] | None = None
    tries: int = 0
    # Then it is not tried again.
    has_spoken: bool = False
    is_cancelled: bool = False


class Replicas:
    def __init__(self, name: str, members: Sequence[Worker], *, by_prefix: bool) -> None:
        self.members = members
        self.restarts = 0
        self.on_restart: Callable[[ModelInfo], None] = lambda _: None
        self._name = name
        self._infos: dict[Worker, ModelInfo] = {}
        self._router = Router(len(members), by_prefix=by_prefix)
        self._jobs: dict[int, _Job] = {}
        self._loads = Counter[int]()
        self._seen_restarts = [0] * len(members)
        self._numbers = count(1)
        self._tasks: set[asyncio.Task[object]] = set()

    @property
    def state(self) -> str:
        states = [member.state for member in self.members]
        return "ready" if self._ready() else min(states, key=lambda each: each == "loading")

    async def fetch(self) -> int:
        return await self.members[0].fetch() * len(self.members)

    async def start(self) -> ModelInfo:
        """It fails only if every replica does."""
        starts = [asyncio.create_task(member.start()) for member in self.members]
        self._tasks.update(starts)
        await _first_success(starts)
        for member, task in zip(self.members, starts, strict=True):
            task.add_done_callback(partial(self._after_start, member))
            member.on_restart = partial(self._note, member)
        _, late = await asyncio.wait(starts, timeout=_STRAGGLER_SECONDS)
        if late:
            log.warning("%s: starting without %d of its replicas", self._name, len(late))
        for member, task in zip(self.members, starts, strict=True):
            if task.done() and not task.exception():
                self._infos.setdefault(member, task.result())
        return self._info()

    async def submit(self, request: Request, listener: Listener) -> int:
        await self._wait_for_one()
        number = next(self._numbers)
        if isinstance(request, Grammar) and request.is_warm_up:
            for member in self.members:
                member.warm_up = request
            await self._tell_all(number, request, listener)
        elif isinstance(request, Adapter | DropAdapter | ShareCores | Inspect):
            await self._tell_all(number, request, listener)
        else:
            await self._place(number, _Job(request, listener))
        return number

    def cancel(self, job: int) -> None:
        if running := self._jobs.get(job):
            running.is_cancelled = True
            if running.place:
                self.members[running.place[0]].cancel(running.place[1])

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(
            *self._tasks, *(m.close() for m in self.members), return_exceptions=True
        )

    def _after_start(self, member: Worker, task: asyncio.Task[ModelInfo]) -> None:
        if task.cancelled() or member.state == "stopped":
            return
        if error := task.exception():
            log.error("%s: a replica cannot start: %s", self._name, error)
            member.keep_trying()
        else:
            self._note(member, task.result())

    def _note(self, member: Worker, info: ModelInfo) -> None:
        self._infos[member] = info
        self.on_restart(self._info())

    def _info(self) -> ModelInfo:
        """Any replica may get a request, so the smallest context holds for all."""
        info, number = min(self._infos.values(), key=lambda each: each.context), len(self.members)
        places, memory = info.max_running * number, info.memory_bytes * number
        on_gpus = info.gpu_bytes * number
        return replace(info, max_running=places, memory_bytes=memory, gpu_bytes=on_gpus)

    def _ready(self) -> list[int]:
        for at, member in enumerate(self.members):
            if member.restarts != self._seen_restarts[at]:
                self._seen_restarts[at], self.restarts = member.restarts, self.restarts + 1
                self._router.forget(at)
        return [at for at, member in enumerate(self.members) if member.state == "ready"]

    async def _wait_for_one(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(RESTART_PATIENCE_SECONDS):
                while self.state not in ("ready", "stopped"):
                    await asyncio.sleep(0.05)
        if (state := self.state) != "ready":
            raise UnavailableError(f"The model {self._name!r} is {state}. Try again shortly.")

    async def _place(self, number: int, job: _Job) -> None:
        loads = {at: self._loads[at] for at in self._ready()}
        if isinstance(job.request, Work):
            at = self._router.choose(job.request, loads)
        else:
            at = min(loads, key=loads.__getitem__)
        job.place = at, await self.members[at].submit(job.request, partial(self._hear, number, at))
        job.tries += 1
        self._jobs[number] = job
        self._loads[at] += isinstance(job.request, Work)

    def _hear(self, number: int, replica: int, event: Event) -> None:
        job = self._jobs[number]
        job.has_spoken |= event.has_output
        if event.done:
            job.place = None
            self._loads[replica] -= isinstance(job.request, Work)
        if event.lost and not (job.has_spoken or job.is_cancelled) and job.tries <= MOST_RETRIES:
            self._tasks.add(task := asyncio.create_task(self._retry(number, job, event)))
            task.add_done_callback(self._tasks.discard)
        else:
            self._pass_on(number, event)

    def _pass_on(self, number: int, event: Event) -> None:
        job = self._jobs.pop(number) if event.done else self._jobs[number]
        event.job = number
        job.listener(event)

    async def _retry(self, number: int, job: _Job, loss: Event) -> None:
        """Usage is in running totals, so the new try's takes the place of the lost one's."""
        try:
            with suppress(UnavailableError):
                await self._wait_for_one()
                if not job.is_cancelled:
                    await self._place(number, job)
        finally:
            if job.place is None:
                self._pass_on(number, loss)

    async def _tell_all(self, number: int, request: Request, listener: Listener) -> None:
        """A replica that misses an adapter loads it when a request names it."""
        ready, events = self._ready(), list[Event]()
        if isinstance(request, ShareCores):
            request = ShareCores(max(1, request.threads // len(self.members)))

        def hear(event: Event) -> None:
            events.append(event)
            if len(events) == len(ready):
                failures = (each for each in events if each.error and not each.lost)
                loads = [astuple(each.load) for each in events if each.load]
                load = Load(*map(sum, zip(*loads, strict=True)))
                listener(replace(next(failures, Event(0, done=True)), job=number, load=load))

        for at in ready:
            await self.members[at].submit(request, hear)


async def _first_success(starts: list[asyncio.Task[ModelInfo]]) -> ModelInfo:
    for start in asyncio.as_completed(starts):
        with suppress(LoadError, OSError):
            return await start
    return starts[0].result()
