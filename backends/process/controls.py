"""In a worker: carries out the gateway's commands, between steps."""

import logging

from backends.base import (
    Adapter,
    DropAdapter,
    Embed,
    Event,
    Generate,
    Inspect,
    ModelInfo,
    Score,
    ShareCores,
)
from backends.engine.runtime import Adapts, Engine, Threaded
from backends.engine.tiers.identity import adapter_stamp
from backends.engine.tiers.tiers import Tiers
from backends.errors import Fault, LoadError
from backends.process import wire
from backends.system.logs import explain

log = logging.getLogger(__name__)


class Controls:
    def __init__(self, engines: list[Engine], tiers: Tiers | None = None) -> None:
        self._tiers = tiers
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
        if misfit := _misfit(request, self._engine.info):
            return [Event(job, done=True, error=misfit, fault="request")]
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
            stamp = adapter_stamp(adapter)
            self._engine.runtime.load_adapter(adapter)
        except Exception as error:  # A file's readers fail in every way on a bad one.
            log.debug("loading an adapter failed", exc_info=True)
            return explain(error)
        self._adapters.add(adapter.key)
        if self._tiers and adapter_stamp(adapter) == stamp:
            self._tiers.roots.adapters[adapter.key] = stamp
        return None

    def _drop(self, key: str) -> None:
        if key in self._adapters:
            self._adapters.remove(key)
            self._engine.runtime.drop_adapter(key)

    def _share(self, threads: int) -> None:
        for engine in self._engines:
            if isinstance(engine.runtime, Threaded):
                engine.runtime.use_threads(threads)


def _misfit(request: object, info: ModelInfo) -> str | None:
    """The gateway checks this, but may have done so before a restart that shrank the context."""
    if isinstance(request, Generate):
        longest = max(map(len, request.prompts)) + (request.max_tokens != 0)
    elif isinstance(request, Embed | Score):
        longest = max(map(len, request.inputs), default=0)
    else:
        return None
    exceeds = f"the prompt is too long, and exceeds the context window of {info.context} tokens"
    return exceeds if longest > info.context else None
