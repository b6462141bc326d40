"""The program that a worker process runs: load one model, then step it for the gateway."""

import gc
import logging
import os
import queue
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import msgspec

from backends.artifacts.progress import reporting
from backends.base import Event
from backends.engine.runtime import Engine
from backends.engine.tiers.limits import TierLimits
from backends.engine.tiers.tiers import Tiers
from backends.process import wire
from backends.process.controls import Controls
from backends.process.loading import fetched_bytes, import_ahead, load_engines
from backends.process.preparation import Preparer
from backends.process.spare import wait_for_arguments
from backends.process.tiering import Tiering
from backends.spec import ModelSpec
from backends.system import ipc
from backends.system.logs import configure_logging, explain

log = logging.getLogger("backends.process.host")

# libllama splits text with std::regex, which recurses once per character of a long word.
_THREAD_STACK_BYTES = 1 << 28


class Host:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._send_lock = threading.Lock()
        # None says that the gateway has gone.
        self._inbox: queue.SimpleQueue[tuple[wire.Command, float] | None] = queue.SimpleQueue()
        self._step_began: float | None = None
        self._tiers: Tiers | None = None
        self._engine: Engine
        self._preparer: Preparer | None = None
        self._controls: Controls

    def run(self, spec: ModelSpec, home: Path, limits: TierLimits | None, only_fetch: bool) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            with reporting(lambda progress: self._send(wire.Fetching(progress))):
                if only_fetch:
                    self._send(wire.Fetched(fetched_bytes(spec, home)))
                    return
                tiering = Tiering(spec, home, limits) if limits else None
                engines = load_engines(spec, home)
            self._tiers = tiering.attach_to(engines[0]) if tiering else None
            self._engine, self._controls = engines[0], Controls(engines, self._tiers)
            sight = getattr(self._engine, "sight", None)
            if (tokenizer := self._engine.tokenizer) is not None:
                self._preparer = Preparer(tokenizer, self._deliver, sight)
        except Exception as error:
            log.debug("loading failed", exc_info=True)
            self._send(wire.LoadFailed(explain(error)))
            return
        # What loading made lives for good, and would only lengthen each collection.
        gc.freeze()
        self._send(wire.Loaded(self._engine.info))
        threading.Thread(target=self._pulse, args=[spec.step_timeout], daemon=True).start()
        while True:
            self._take_commands()
            self._step_began = time.monotonic()
            events = self._engine.step()
            self._step_began = None
            if events:
                self._report(*events)

    def _pulse(self, step_timeout: float) -> None:
        """Counts beats and not seconds, so that a paused machine fails no step."""
        step, beats = None, 0
        while True:
            time.sleep(wire.PULSE_SECONDS)
            step, beats = self._step_began, beats + 1 if step == self._step_began else 0
            if step is not None and beats * wire.PULSE_SECONDS >= step_timeout:
                os._exit(ipc.STUCK)
            self._report()

    def _take_commands(self) -> None:
        while not (self._engine.busy and self._inbox.empty()):
            if (delivery := self._next_delivery()) is None:
                self._save_and_exit()
            if events := self._controls.obey(*delivery):
                self._report(*events)

    def _next_delivery(self) -> tuple[wire.Command, float] | None:
        while self._tiers and self._inbox.empty():
            seconds = self._tiers.while_idle()
            # Even with all done, other replicas may be saving the prompt that comes next.
            with suppress(queue.Empty):
                return self._inbox.get(timeout=wire.PULSE_SECONDS if seconds is None else seconds)
        return self._inbox.get()

    def _save_and_exit(self) -> NoReturn:
        if self._tiers:
            self._tiers.close()
        os._exit(0)

    def _listen(self) -> None:
        """Ends the process when the gateway goes, even in the middle of a load or a step.

        If it keeps prompts on disk, it first gets a while to save them.
        """
        try:
            with suppress(OSError), self._connection.makefile("rb") as stream:
                while header := stream.read(ipc.HEADER.size):
                    self._dispatch(wire.commands.decode(stream.read(*ipc.HEADER.unpack(header))))
        except Exception:
            log.exception("the worker cannot read its commands")
        if self._tiers and self._tiers.store.disk:
            self._inbox.put(None)
            time.sleep(wire.SAVING_SECONDS)
        os._exit(0)

    def _dispatch(self, command: wire.Command) -> None:
        if not (self._preparer and self._preparer.take(command)):
            self._deliver(command)

    def _deliver(self, message: Event | wire.Command) -> None:
        if isinstance(message, Event):
            self._report(message)
        else:
            self._inbox.put((message, time.monotonic()))

    def _report(self, *events: Event) -> None:
        self._send(wire.Report(list(events)))

    def _send(self, message: wire.Message) -> None:
        # If the gateway has gone, the listening thread is about to end the process.
        with self._send_lock, suppress(OSError):
            self._connection.sendall(wire.frame(message))


def main(descriptor: str, *arguments: str) -> None:
    """A spare worker is given only a backend's name."""
    # A service manager signals every process at once, but running requests must finish first.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # We tokenise one text a call, which its thread pool would only delay.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    threading.stack_size(_THREAD_STACK_BYTES)
    connection = socket.socket(fileno=int(descriptor))
    if len(arguments) == 1:
        import_ahead(*arguments)
        arguments = tuple(wait_for_arguments(connection))
    spec, home, log_level, log_format, tiers, mode = arguments
    configure_logging(log_level, log_format)
    host = Host(connection)
    limits = msgspec.json.decode(tiers, type=TierLimits | None)
    host.run(ModelSpec.model_validate_json(spec), Path(home), limits, mode == "fetch")


if __name__ == "__main__":
    main(*sys.argv[1:])
