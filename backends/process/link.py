"""The line to one worker process, from its start to its end."""

import asyncio
import os
import signal
import subprocess
from contextlib import suppress
from typing import Protocol

import psutil

from backends.process import wire
from backends.process.spare import start_worker
from backends.system import ipc

EXIT_SECONDS = 1.0
_POLL_SECONDS = 0.005


class Link(Protocol):
    def send(self, command: wire.Command) -> None: ...

    async def receive(self) -> bytes | None:
        """The next message, or None once the process has gone."""

    async def cpu_seconds(self) -> float | None:
        """What the process has used so far, if that can be known."""

    async def end(self, patience: float = EXIT_SECONDS) -> str:
        """Make sure that the process has gone, and say how it went. It is killed after a while."""


class LocalLink:
    def __init__(
        self,
        process: subprocess.Popen[bytes],
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._process = process
        self._reader = reader
        self._writer = writer
        self._unsent: list[bytes] = []

    @classmethod
    async def spawn(
        cls, arguments: list[str], environment: dict[str, str] | None = None
    ) -> "LocalLink":
        process, ours, _ = start_worker(arguments, environment or dict(os.environ))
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
        try:
            header = await self._reader.readexactly(ipc.HEADER.size)
            return await self._reader.readexactly(*ipc.HEADER.unpack(header))
        except (asyncio.IncompleteReadError, OSError):
            return None

    async def cpu_seconds(self) -> float | None:
        with suppress(psutil.Error):
            return sum(psutil.Process(self._process.pid).cpu_times()[:2])
        return None

    async def end(self, patience: float = EXIT_SECONDS) -> str:
        # Closing would wait for a process that reads no more.
        self._writer.transport.abort()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._exit_status(), patience)
        # Its group has any other ranks of its model.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        status = await self._exit_status()
        if status == ipc.STUCK:
            return "hung in a step for longer than `step_timeout`"
        if status == ipc.RANK_LOST:
            return "lost one of its ranks"
        if status == -signal.SIGKILL:
            return "was killed, perhaps for lack of memory"
        return f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited ({status})"

    async def _exit_status(self) -> int:
        """asyncio can wait only for its own processes, and a spare is older than the event loop."""
        while (status := self._process.poll()) is None:
            await asyncio.sleep(_POLL_SECONDS)
        return status
