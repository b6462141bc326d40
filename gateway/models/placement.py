"""Chooses what runs a model: one process, several, or actors on Ray."""

import asyncio
import math
import os
import threading
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from backends.artifacts.adapters import PEFT_CONFIG
from backends.base import Backend
from backends.errors import LoadError
from backends.planning.room import Room
from backends.process.link import Link, LocalLink
from backends.process.replicas.group import Replicas
from backends.process.worker import Worker
from backends.system.hardware import usable_cores, visible_gpus
from gateway.models.tiers import tier_limits
from gateway.settings import ModelSettings, ServerSettings

# Of a GPU's free memory, for the KV pools of all the replicas on it.
_POOLS_SHARE = 0.6
# Two models must not join the cluster at once.
_joining = threading.Lock()


async def new_backend(
    name: str,
    model: ModelSettings,
    server: ServerSettings,
    ray_address: str | None,
    room: Callable[[], Room],
) -> Backend:
    """`room` is asked at each start of a worker, since other models come and go."""
    if model.backend == "auto" and model.peft_adapters is None:
        found = await asyncio.to_thread(any, server.adapter_folder.rglob(PEFT_CONFIG))
        model = model.model_copy(update={"peft_adapters": found or None})
    if ray_address:
        members = await asyncio.to_thread(_on_ray, name, model, server, ray_address)
    elif model.replicas > 1:
        members = await asyncio.to_thread(_on_this_machine, name, model, server, room)
    else:
        logging = server.log_level, server.log_format
        return Worker(
            name, model, server.home, *logging, partial(_spawn, room, {}, 1), tier_limits(server)
        )
    return Replicas(name, members, by_prefix=model.routing == "prefix")


async def _spawn(
    room: Callable[[], Room], variables: dict[str, str], gpu_copies: int, arguments: list[str]
) -> Link:
    own = replace(room(), gpu_copies=gpu_copies)
    return await LocalLink.spawn(arguments, os.environ | variables | own.environment())


def _on_this_machine(
    name: str, model: ModelSettings, server: ServerSettings, room: Callable[[], Room]
) -> list[Worker]:
    gpus, each = visible_gpus() if model.device in ("auto", "cuda") else [], model.devices
    cores = usable_cores() // (model.replicas * model.tensor_parallel)
    spec, workers = model.model_copy(update={"threads": model.threads or max(1, cores)}), []
    sharers = math.ceil(model.replicas * each / len(gpus)) if gpus else model.replicas
    if gpus and sharers > 1:
        spec.memory_fraction = model.memory_fraction or _POOLS_SHARE / sharers
    for at in range(model.replicas):
        own = [gpus[(at * each + offset) % len(gpus)] for offset in range(each)] if gpus else []
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(own)} if own else {}
        spawn = partial(_spawn, room, variables, sharers)
        logging = server.log_level, server.log_format
        tiers = tier_limits(server)
        workers.append(Worker(f"{name} #{at + 1}", spec, server.home, *logging, spawn, tiers))
    return workers


def _on_ray(name: str, model: ModelSettings, server: ServerSettings, address: str) -> list[Worker]:
    try:
        from backends.process.replicas.on_ray import RayWorker, connect
    except ImportError as error:
        fix = 'make install EXTRAS=ray, or pip install ".[ray]"'
        raise LoadError(f"[cluster] needs the ray extra: {fix}") from error
    with _joining:
        connect(address)
    shared = model, model.gpus, server.home, server.log_level, server.log_format
    # Revoking a key could not reach another node's disk.
    tiers = tier_limits(server, on_disk=False)
    return [RayWorker(f"{name} #{at + 1}", *shared, tiers) for at in range(model.replicas)]
