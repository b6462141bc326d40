"""A Backend that runs its model in a process of its own, and restarts it when it dies."""

import asyncio
import itertools
import logging
import signal
import socket
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from backends import wire
from backends.base import Event, Listener, ModelInfo, Request, Usage
from backends.errors import LoadError, UnavailableError
from backends.spec import ModelSpec

log = logging.getLogger(__name__)

# How long a request waits for a restart before it is refused.
RESTART_PATIENCE_SECONDS = 10.0
# A worker that dies sooner than this after starting makes the next start wait longer.
_STABLE_SECONDS = 60.0
_LONGEST_BACKOFF_SECONDS = 30.0


@dataclass
class _Job:
    listener: Listener
    usage: Usage = field(default_factory=Usage)


class _Process:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._process = process
        self._reader = reader
        self._writer = writer
        self._unsent: list[bytes] = []

    @classmethod
    async def spawn(cls, arguments: list[str]) -> "_Process":
        ours, theirs = socket.socketpair()
        with theirs:
            # -P keeps the working folder, which may hold a `backends` of its own, off the path.
            # A new session keeps Ctrl-C for the gateway.
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "backends.host", str(theirs.fileno()), *arguments),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        return cls(process, *await asyncio.open_connection(sock=ours))

    def send(self, command: wire.Command) -> None:
        """Commands of one turn of the event loop share a write, and so wake the worker once."""
        frame = wire.frame(command)
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(frame)

    def _flush(self) -> None:
        frames, self._unsent = self._unsent, []
        if not self._writer.is_closing():
            self._writer.write(b"".join(frames))

    async def receive(self) -> bytes | None:
        """The next message, or None once the process has gone."""
        try:
            header = await self._reader.readexactly(wire.HEADER.size)
            return await self._reader.readexactly(*wire.HEADER.unpack(header))
        except (asyncio.IncompleteReadError, OSError):
            return None

    async def end(self) -> str:
        """Make sure that the process has gone, and say how it went."""
        self._writer.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), 1)
        with suppress(ProcessLookupError):
            self._process.kill()
        status = await self._process.wait()
        if status == -signal.SIGKILL:
            return "was killed, perhaps for lack of memory"
        return f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited ({status})"


class Worker:
    def __init__(
        self,
        name: str,
        spec: ModelSpec,
        home: Path,
        log_level: str = "info",
        log_format: str = "text",
    ) -> None:
        self.state = "loading"
        self.restarts = 0
        self._name = name
        fields = spec.model_dump_json(include=set(ModelSpec.model_fields), exclude_defaults=True)
        self._arguments = [fields, str(home), log_level, log_format]
        self._process: _Process | None = None
        self._supervisor: asyncio.Task[None] | None = None
        self._ready = asyncio.Event()
        self._jobs: dict[int, _Job] = {}
        self._numbers = itertools.count(1)

    async def fetch(self) -> int:
        size = await self._spawn("fetch")
        assert isinstance(size, int)
        assert self._process is not None
        await self._process.end()
        return size

    async def start(self) -> ModelInfo:
        info = await self._launch()
        self._supervisor = asyncio.create_task(self._supervise())
        return info

    async def submit(self, request: Request, listener: Listener) -> int:
        if self.state == "restarting":
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ready.wait(), RESTART_PATIENCE_SECONDS)
        if self.state != "ready" or self._process is None:
            raise UnavailableError(f"The model {self._name!r} is {self.state}. Try again shortly.")
        job = next(self._numbers)
        self._process.send(wire.Command(job, request))
        self._jobs[job] = _Job(listener)
        return job

    def cancel(self, job: int) -> None:
        if job in self._jobs and self._process is not None:
            self._process.send(wire.Command(job, None))

    async def close(self) -> None:
        self.state = "stopped"
        if self._supervisor is not None:
            self._supervisor.cancel()
        self._fail_jobs("the server shut down before the request finished")
        if self._process is not None:
            await self._process.end()

    async def _launch(self) -> ModelInfo:
        info = await self._spawn("serve")
        assert isinstance(info, ModelInfo)
        self.state = "ready"
        self._ready.set()
        return info

    async def _spawn(self, mode: str) -> ModelInfo | int:
        process = self._process = await _Process.spawn([*self._arguments, mode])
        message = await process.receive()
        greeting: ModelInfo | int | str = wire.greetings.decode(message) if message else ""
        if isinstance(greeting, str):
            ending = await process.end()
            raise LoadError(greeting or f"the worker {ending} while loading")
        return greeting

    async def _supervise(self) -> None:
        backoff = 0.0
        while True:
            started = time.monotonic()
            await self._relay()
            if time.monotonic() - started > _STABLE_SECONDS:
                backoff = 0.0
            while self.state != "ready":
                await asyncio.sleep(backoff)
                backoff = min(max(0.5, 2 * backoff), _LONGEST_BACKOFF_SECONDS)
                try:
                    await self._launch()
                except (LoadError, OSError) as error:
                    log.error("%s: cannot restart: %s", self._name, error)
            self.restarts += 1
            log.info("%s: restarted", self._name)

    async def _relay(self) -> None:
        """Hand events to their listeners until the process dies."""
        assert self._process is not None
        while message := await self._process.receive():
            for event in wire.events.decode(message):
                job = self._jobs.pop(event.job) if event.done else self._jobs[event.job]
                job.usage = event.usage
                job.listener(event)
        self.state = "restarting"
        self._ready.clear()
        cause = f"the model's worker process {await self._process.end()}; it is being restarted"
        log.error("%s: %s", self._name, cause)
        self._fail_jobs(cause)

    def _fail_jobs(self, cause: str) -> None:
        jobs, self._jobs = self._jobs, {}
        for number, job in jobs.items():
            job.listener(Event(number, done=True, error=cause, usage=job.usage))
