"""Gives an engine its tiers, if its runtime can save."""

from importlib.metadata import version
from typing import cast

from backends.engine.generation import GenerationEngine
from backends.engine.runtime import Saves
from backends.engine.tiers.disk import Disk
from backends.engine.tiers.folder import model_folder
from backends.engine.tiers.identity import Roots
from backends.engine.tiers.limits import TierLimits
from backends.engine.tiers.pieces import digest
from backends.engine.tiers.store import Store
from backends.engine.tiers.tiers import Tiers
from backends.system.hardware import available_memory

_USUAL_MEMORY_BYTES, _SHARE_OF_FREE_MEMORY = 2 * 10**9, 8


def attach(engine: GenerationEngine, limits: TierLimits, label: str, weights: object) -> Tiers:
    """The runtime `Saves`. `label` names the model to people, and `weights` identifies it."""
    runtime, info = cast(Saves, engine.runtime), engine.info
    layout = runtime.cache_format, info.backend, info.cache_bytes_per_token
    identity = digest(weights, layout, version("hearthgate"))
    disk = Disk(limits.disk, model_folder(label, identity)) if limits.disk else None
    if (memory := limits.memory_bytes) is None:
        memory = min(_USUAL_MEMORY_BYTES, available_memory() // _SHARE_OF_FREE_MEMORY)
    roots = Roots(identity, info.parameters)
    tiers = Tiers(runtime, engine.scheduler, Store(memory, disk), roots, limits)
    engine.scheduler.tiers, engine.scheduler.cache.before_eviction = tiers, tiers.before_eviction
    return tiers
