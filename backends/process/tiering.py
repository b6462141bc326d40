"""In a worker: decides which of the cache's tiers a model can have."""

import logging
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from backends.engine.generation import GenerationEngine
from backends.engine.runtime import Engine, Saves
from backends.engine.tiers.attaching import attach
from backends.engine.tiers.identity import stamp
from backends.engine.tiers.limits import TierLimits
from backends.engine.tiers.tiers import Tiers
from backends.errors import LoadError
from backends.registry import loader_named
from backends.spec import ModelSpec

log = logging.getLogger(__name__)


class Tiering:
    """Made before the model is loaded, to see whether its files are replaced meanwhile."""

    def __init__(self, spec: ModelSpec, home: Path, limits: TierLimits) -> None:
        self._spec, self._home, self._limits = spec, home, limits
        self._before = self._local_stamp()

    def attach_to(self, engine: Engine) -> Tiers | None:
        limits, name, runtime = self._limits, self._spec.parsed_source.name, engine.runtime
        if not isinstance(engine, GenerationEngine) or not (
            limits.disk or limits.memory_bytes != 0
        ):
            return None
        if not (isinstance(runtime, Saves) and runtime.cache_format):
            log.info("%s: its cache cannot be saved, so prompts are kept only while live", name)
            return None
        weights = None
        try:
            weights = limits.disk and self._weights(engine)
        except (LoadError, OSError) as error:
            log.warning("%s: prompts are not kept on disk: %s", name, error)
            limits = replace(limits, disk=None)
        return attach(engine, limits, name, weights)

    def _weights(self, engine: Engine) -> object:
        """With a plug-in's own settings, any of which may change what it computes."""
        spec = self._spec
        if self._local_stamp() != self._before:
            raise LoadError("its files changed while it was loading")
        loader = loader_named(engine.info.backend if spec.backend == "auto" else spec.backend)
        return stamp(loader.fetch(spec, self._home)), spec.model_extra, spec.trust_remote_code

    def _local_stamp(self) -> str | None:
        source = self._spec.parsed_source
        with suppress(OSError):
            return stamp(source.path) if source.is_local else None
        return None
