"""Workers on a Ray cluster. Ray places, watches and restarts an actor, which runs a worker."""

import asyncio
import logging
import os
import socket
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError

from backends.artifacts.adapters import PEFT_CONFIG, PEFT_WEIGHTS, locate_adapter
from backends.audio import Recording, Transcribe
from backends.base import Adapter, Generate, Score
from backends.engine.tiers.limits import TierLimits
from backends.errors import LoadError
from backends.process import wire
from backends.process.link import EXIT_SECONDS, Link, LocalLink
from backends.process.worker import Worker
from backends.spec import ModelSpec
from backends.system.logs import one_line

log = logging.getLogger(__name__)

# Long enough for an autoscaler to add a node.
_PLACEMENT_SECONDS = 300
# Waiting longer would slow the count of a silent node's missed pulses.
_ANSWER_SECONDS = 0.2
_NODE_LOST = "was lost with its Ray actor or node"


class Node:
    """The actor. Each worker that it runs has a number, and calls about earlier ones do nothing."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="hearthgate-")
        self._workers: dict[int, tuple[LocalLink, asyncio.Queue[bytes | None], object]] = {}

    async def open(self, worker: int, arguments: list[str]) -> str:
        """Returns the folder for adapters."""
        for earlier in list(self._workers):
            await self.end(earlier)
        link, messages = await LocalLink.spawn(arguments), asyncio.Queue[bytes | None]()

        async def collect() -> None:
            try:
                while message := await link.receive():
                    messages.put_nowait(message)
            finally:
                messages.put_nowait(None)

        self._workers[worker] = link, messages, asyncio.create_task(collect())
        return self._folder.name

    async def send(
        self, worker: int, commands: list[wire.Command], files: dict[str, bytes]
    ) -> None:
        for name, data in files.items():
            (path := Path(self._folder.name, name)).parent.mkdir(exist_ok=True)
            await asyncio.to_thread(path.write_bytes, data)
        for command in commands if worker in self._workers else []:
            self._workers[worker][0].send(command)

    async def receive(self, worker: int) -> list[bytes | None]:
        if worker not in self._workers:
            return [None]
        messages = self._workers[worker][1]
        return [await messages.get(), *(messages.get_nowait() for _ in range(messages.qsize()))]

    async def cpu_seconds(self, worker: int) -> float | None:
        return await self._workers[worker][0].cpu_seconds() if worker in self._workers else None

    async def end(self, worker: int) -> str:
        return await self._workers.pop(worker)[0].end() if worker in self._workers else _NODE_LOST


class RayLink:
    def __init__(self, actor: Any, worker: int, folder: str) -> None:
        self._actor, self._worker, self._folder = actor, worker, folder
        self._unsent: asyncio.Queue[wire.Command] = asyncio.Queue()
        self._unread: list[bytes | None] = []
        self._shipped: set[str] = set()
        self._sending = asyncio.create_task(self._send_in_order())

    def send(self, command: wire.Command) -> None:
        self._unsent.put_nowait(command)

    async def receive(self) -> bytes | None:
        if not self._unread:
            try:
                self._unread = (await self._actor.receive.remote(self._worker))[::-1]
            except RayError:
                return None
        return self._unread.pop()

    async def cpu_seconds(self) -> float | None:
        with suppress(RayError, TimeoutError):
            asked = self._actor.cpu_seconds.remote(self._worker)
            used: float | None = await asyncio.wait_for(asked, _ANSWER_SECONDS)
            return used
        return None

    async def end(self, patience: float = EXIT_SECONDS) -> str:
        self._sending.cancel()
        with suppress(RayError, TimeoutError):
            return str(await asyncio.wait_for(self._actor.end.remote(self._worker), patience + 1))
        return _NODE_LOST

    async def _send_in_order(self) -> None:
        """Ray may reorder the calls to an actor that runs several at once."""
        try:
            while True:
                commands, files = [await self._unsent.get()], dict[str, bytes]()
                commands += (self._unsent.get_nowait() for _ in range(self._unsent.qsize()))
                commands = [await self._for_the_node(each, files) for each in commands]
                await self._actor.send.remote(self._worker, commands, files)
        except Exception as error:
            log.warning("cannot send commands to a worker on Ray: %s", one_line(error)[-400:])
            # Their jobs would never be answered, unless the worker is seen to end.
            self._actor.end.remote(self._worker)

    async def _for_the_node(self, command: wire.Command, files: dict[str, bytes]) -> wire.Command:
        """An adapter's files are on the gateway's disk, and go along the first time it is named."""
        if isinstance(command, wire.Cancel):
            return command
        job, request = command.job, command.request
        if isinstance(request, Adapter):
            return wire.Submit(job, await self._ship(request, files))
        if isinstance(request, Generate | Score) and request.adapter:
            return wire.Submit(
                job, replace(request, adapter=await self._ship(request.adapter, files))
            )
        if isinstance(request, Recording):
            return wire.Submit(job, await _with_data(request))
        if isinstance(request, Transcribe):
            return wire.Submit(job, replace(request, recording=await _with_data(request.recording)))
        return command

    async def _ship(self, adapter: Adapter, files: dict[str, bytes]) -> Adapter:
        if adapter.key not in self._shipped:
            try:
                files |= await asyncio.to_thread(_read_adapter, adapter)
                self._shipped.add(adapter.key)
            except (LoadError, OSError) as error:
                # The worker then fails the job for the lack of them.
                log.error("cannot read the adapter %r: %s", adapter.path, error)
        return replace(adapter, folder=self._folder, path=adapter.key)


async def _with_data(recording: Recording) -> Recording:
    # The file has gone if its sender has. Then the job fails, and no one hears of it.
    with suppress(OSError):
        return replace(recording, data=await asyncio.to_thread(Path(recording.path).read_bytes))
    return recording


def _read_adapter(adapter: Adapter) -> dict[str, bytes]:
    path = locate_adapter(adapter.folder, adapter.path)
    if path.is_file():
        return {adapter.key: path.read_bytes()}
    return {
        f"{adapter.key}/{name}": (path / name).read_bytes() for name in (PEFT_CONFIG, PEFT_WEIGHTS)
    }


class RayWorker(Worker):
    def __init__(
        self,
        name: str,
        spec: ModelSpec,
        gpus: float | None,
        home: Path,
        log_level: str,
        log_format: str,
        tiers: TierLimits | None = None,
    ) -> None:
        threads = spec.threads or 1
        super().__init__(
            name,
            spec.model_copy(update={"threads": threads}),
            home,
            log_level,
            log_format,
            self._open,
            tiers,
        )
        self._starts = count()
        if gpus is None:
            has_gpus = spec.device != "cpu" and ray.cluster_resources().get("GPU")
            gpus = spec.devices if has_gpus else 0
        self._needs = needs = {"num_cpus": threads * spec.tensor_parallel, "num_gpus": gpus}
        actor: Any = ray.remote(Node)
        self._actor = actor.options(max_restarts=-1, scheduling_strategy="SPREAD", **needs).remote()

    async def close(self) -> None:
        await super().close()
        ray.kill(self._actor)

    async def _open(self, arguments: list[str]) -> Link:
        loop, needs = asyncio.get_running_loop(), f"room for {self._needs}"
        warning = loop.call_later(
            10, log.warning, "%s: waiting for Ray to find %s", self._name, needs
        )
        try:
            async with asyncio.timeout(_PLACEMENT_SECONDS):
                return await self._open_once_placed(arguments)
        except TimeoutError:
            raise LoadError(f"Ray has no node with {needs}; lower `threads` or `gpus`") from None
        except RayError as error:
            raise LoadError(f"Ray cannot run its worker: {one_line(error)[-400:]}") from error
        finally:
            warning.cancel()

    async def _open_once_placed(self, arguments: list[str]) -> Link:
        while True:
            with suppress(ActorUnavailableError):
                number = next(self._starts)
                return RayLink(
                    self._actor, number, await self._actor.open.remote(number, arguments)
                )
            await asyncio.sleep(0.5)


@cache
def connect(address: str) -> None:
    """It blocks."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        if port.isdigit():
            # Ray would go on trying for minutes.
            socket.create_connection((host.strip("[]"), int(port)), 5).close()
        ray.init(address, logging_level=logging.WARNING, configure_logging=False)
    except (OSError, OverflowError, RuntimeError, ValueError) as error:
        raise LoadError(f"cannot join the Ray cluster at {address}: {one_line(error)}") from error
