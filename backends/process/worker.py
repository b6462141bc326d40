"""A Backend that runs its model in a process of its own, and restarts it when it dies or hangs."""

import asyncio
import itertools
import json
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from msgspec.json import encode

from backends.artifacts.progress import Progress
from backends.base import Event, Grammar, Listener, ModelInfo, Request, Usage
from backends.engine.tiers.limits import TierLimits
from backends.errors import LoadError, UnavailableError
from backends.process import wire
from backends.process.link import EXIT_SECONDS, Link, LocalLink
from backends.spec import ModelSpec
from backends.system.logs import explain
from backends.system.supervision import supervised

log = logging.getLogger(__name__)

# How long a request waits for a restart before it is refused.
RESTART_PATIENCE_SECONDS = 10.0
# A worker that dies sooner than this after starting makes the next start wait longer.
_STABLE_SECONDS = 60.0
_LONGEST_BACKOFF_SECONDS = 30.0
# A worker has hung when it has missed this many pulses and used no processor time in them, or
# has missed the second number whatever it does. Native code can hold the GIL for seconds.
_IDLE_PULSES, _BUSY_PULSES = 3, 30


@dataclass
class _Job:
    listener: Listener
    usage: Usage = field(default_factory=Usage)


class Worker:
    def __init__(
        self,
        name: str,
        spec: ModelSpec,
        home: Path,
        log_level: str = "info",
        log_format: str = "text",
        spawn: Callable[[list[str]], Awaitable[Link]] = LocalLink.spawn,
        tiers: TierLimits | None = None,
    ) -> None:
        self.state = "loading"
        self.restarts = 0
        self.on_restart: Callable[[ModelInfo], None] = lambda _: None
        self.on_progress: Callable[[Progress], None] = lambda _: None
        self.warm_up: Grammar | None = None
        self._name = name
        self._new_link = spawn
        self._backoff = 0.0
        self._missed = 0
        fields = json.dumps(spec.for_backend())
        self._arguments = [fields, str(home), log_level, log_format, encode(tiers).decode()]
        self._patience = wire.SAVING_SECONDS if tiers and tiers.disk else EXIT_SECONDS
        self._process: Link | None = None
        self._supervisor: asyncio.Task[None] | None = None
        self._ready = asyncio.Event()
        self._jobs: dict[int, _Job] = {}
        self._numbers = itertools.count(1)

    async def fetch(self) -> int:
        greeting = await self._spawn("fetch")
        assert isinstance(greeting, wire.Fetched)
        assert self._process is not None
        await self._process.end()
        return greeting.size_bytes

    async def start(self) -> ModelInfo:
        info = await self._launch()
        self._supervisor = asyncio.create_task(supervised(self._supervise))
        return info

    def keep_trying(self) -> None:
        """After a `start` that failed."""
        self.state, self._backoff = "restarting", 1.0
        self._supervisor = asyncio.create_task(supervised(self._supervise))

    async def submit(self, request: Request, listener: Listener) -> int:
        if self.state in ("restarting", "crashing"):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ready.wait(), RESTART_PATIENCE_SECONDS)
        if self.state != "ready" or self._process is None:
            raise UnavailableError(f"The model {self._name!r} is {self.state}. Try again shortly.")
        if isinstance(request, Grammar) and request.is_warm_up:
            self.warm_up = request
        job = next(self._numbers)
        self._process.send(wire.Submit(job, request))
        self._jobs[job] = _Job(listener)
        return job

    def cancel(self, job: int) -> None:
        if job in self._jobs and self._process is not None:
            self._process.send(wire.Cancel(job))

    async def close(self) -> None:
        self.state = "stopped"
        if self._supervisor is not None:
            self._supervisor.cancel()
        self._fail_jobs("the server shut down before the request finished")
        if self._process is not None:
            await self._process.end(self._patience)

    async def _launch(self) -> ModelInfo:
        greeting = await self._spawn("serve")
        assert isinstance(greeting, wire.Loaded)
        self.state = "ready"
        self._ready.set()
        if self.warm_up:
            await self.submit(self.warm_up, lambda _: None)
        return greeting.info

    async def _spawn(self, mode: str) -> wire.Loaded | wire.Fetched:
        process = self._process = await self._new_link([*self._arguments, mode])
        while message := await process.receive():
            if isinstance(greeting := wire.greetings.decode(message), wire.LoadFailed):
                await process.end()
                raise LoadError(greeting.reason)
            if not isinstance(greeting, wire.Fetching):
                return greeting
            self.on_progress(greeting.progress)
        raise LoadError(f"the worker {await process.end()} while loading")

    async def _supervise(self) -> None:
        await self._restart()
        while True:
            started = time.monotonic()
            cause = await self._relay_until_lost()
            if time.monotonic() - started > _STABLE_SECONDS:
                self._backoff = 0.0
            log.error("%s: %s", self._name, cause)
            self._fail_jobs(cause)
            await self._restart()
            self.restarts += 1
            log.info("%s: restarted", self._name)

    async def _restart(self) -> None:
        while self.state != "ready":
            if self._backoff >= 1:
                self.state = "crashing"
                log.error("%s: keeps failing; the next try is in %g s", self._name, self._backoff)
            await asyncio.sleep(self._backoff)
            self._backoff = min(max(0.5, 2 * self._backoff), _LONGEST_BACKOFF_SECONDS)
            try:
                self.on_restart(await self._launch())
            except Exception as error:
                log.error("%s: cannot restart: %s", self._name, explain(error))

    async def _relay_until_lost(self) -> str:
        link = self._process
        assert link is not None
        try:
            async with asyncio.timeout(None) as deadline:
                watching = asyncio.create_task(supervised(partial(self._watch, link, deadline)))
                await self._relay(link)
        except TimeoutError:
            pass
        except Exception:
            # Events may have been lost, and only a restart answers every job.
            log.exception("%s: cannot pass its worker's events on", self._name)
        finally:
            watching.cancel()
        self.state = "restarting"
        self._ready.clear()
        ending = await link.end()
        if deadline.expired():
            is_idle = self._missed < _BUSY_PULSES
            ending = "stopped answering" + (" and used no processor time" if is_idle else "")
        return f"the model's worker process {ending}; it is being restarted"

    async def _relay(self, link: Link) -> None:
        while message := await link.receive():
            self._missed = 0
            for event in wire.reports.decode(message).events:
                job = self._jobs[number := event.job]
                job.usage = event.usage
                job.listener(event)
                if event.done:
                    del self._jobs[number]

    async def _watch(self, link: Link, deadline: asyncio.Timeout) -> None:
        self._missed, idle, used = 0, 0, None
        while self._missed < _BUSY_PULSES and idle < _IDLE_PULSES:
            await asyncio.sleep(wire.PULSE_SECONDS)
            before, used = used, await link.cpu_seconds() if self._missed else None
            idle = idle + 1 if used is not None and used == before else 0
            self._missed += 1
        deadline.reschedule(0)

    def _fail_jobs(self, cause: str) -> None:
        jobs, self._jobs, lost = self._jobs, {}, self.state != "stopped"
        for number, job in jobs.items():
            try:
                job.listener(Event(number, done=True, error=cause, usage=job.usage, lost=lost))
            except Exception:
                log.exception("%s: cannot tell a request that it failed", self._name)
