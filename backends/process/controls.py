"""In a worker: carries out the gateway's commands, between steps."""

import logging

from backends.base import Adapter, DropAdapter, Event, Generate, Inspect, Score, ShareCores
from backends.engine.runtime import Adapts, Engine, Threaded
from backends.errors import Fault, LoadError
from backends.process import wire
from backends.system.logs import explain

log = logging.getLogger(__name__)


class Controls:
    def __init__(self, engines: list[Engine]) -> None:
        self._engines = engines
        self._engine = engines[0]
        self._adapters: set[str] = set()

    def obey(self, command: wire.Command, arrived: float) -> list[Event]:
        """The job's last event, unless the engine has taken the job on."""
        if isinstance(command, wire.Cancel):
            return self._engine.cancel(command.job)
        job, request = command.job, command.request
        adapter = request.adapter if isinstance(request, Generate | Score) else request
        if isinstance(adapter, Adapter) and (error := self._load(adapter)):
            # A request that only uses an adapter did not choose its files.
            fault: Fault = "request" if adapter is request else "backend"
            return [Event(job, done=True, error=error, fault=fault)]
        match request:
            case Inspect():
                return [Event(job, done=True, load=self._engine.load())]
            case DropAdapter(key):
                self._drop(key)
            case ShareCores(threads):
                self._share(threads)
            case Adapter():
                pass
            case _:
                self._engine.add(job, request, arrived)
                return []
        return [Event(job, done=True)]

    def _load(self, adapter: Adapter) -> str | None:
        if adapter.key in self._adapters:
            return None
        try:
            if not isinstance(self._engine.runtime, Adapts):
                raise LoadError("this model takes no adapters")
            self._engine.runtime.load_adapter(adapter)
        except Exception as error:  # A file's readers fail in every way on a bad one.
            log.debug("loading an adapter failed", exc_info=True)
            return explain(error)
        self._adapters.add(adapter.key)
        return None

    def _drop(self, key: str) -> None:
        if key in self._adapters:
            self._adapters.remove(key)
            self._engine.runtime.drop_adapter(key)

    def _share(self, threads: int) -> None:
        for engine in self._engines:
            if isinstance(engine.runtime, Threaded):
                engine.runtime.use_threads(threads)
