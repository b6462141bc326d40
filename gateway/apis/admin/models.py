"""/admin/models"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict

from backends.errors import LoadError
from gateway.apis.openai.models import card
from gateway.errors import GatewayError, quoted, unavailable
from gateway.http.routing import CurrentCatalog, CurrentManager, Router
from gateway.models.catalog import Catalog, Target
from gateway.models.files import Progress
from gateway.models.managed import ManagedModel
from gateway.models.served import ServedModel
from schemas.admin import (
    AdapterStatus,
    AddingStatus,
    CacheStatus,
    ModelStatus,
    ModelStatusList,
    PlanStatus,
    Tensor,
    TensorList,
)

# The others have fields of their own, and `api_key_env` may hold a key by mistake.
_NOT_SHOWN = {"source", "aliases", "adapters", "api_key_env"}

router = Router()


@router.get("/admin/models")
async def list_model_states(manager: CurrentManager) -> ModelStatusList:
    catalog = manager.catalog
    states = await asyncio.gather(*(status_of(catalog, each) for each in catalog.models.values()))
    return ModelStatusList(
        data=states,
        memory_bytes=catalog.machine.memory_bytes,
        memory_budget=catalog.machine.settings.memory_budget,
        gpu_bytes=catalog.machine.gpu_bytes,
        gpu_memory_budget=catalog.machine.settings.gpu_memory_budget,
        adding=[worded(id_, progress) for id_, progress in manager.adding.items()],
        not_served=catalog.not_served,
    )


@router.get("/admin/models/{model:path}/tensors")
async def list_tensors(model: str, catalog: CurrentCatalog) -> TensorList:
    if (info := _find(catalog, model).info) is None:
        raise GatewayError(f"The model {quoted(model)} has not been loaded yet. Load it first.")
    return TensorList(
        data=[
            Tensor(name=each.name, shape=list(each.shape), dtype=each.dtype, bytes=each.size_bytes)
            for each in info.tensors
        ]
    )


@router.get("/admin/models/{model:path}")
async def retrieve_model_state(model: str, catalog: CurrentCatalog) -> ModelStatus:
    return await status_of(catalog, _find(catalog, model))


@router.post("/admin/models/{model:path}/load")
async def load_model(model: str, catalog: CurrentCatalog) -> ModelStatus:
    """Answers when it is loaded."""
    async with loaded(managed := _find(catalog, model)):
        return await status_of(catalog, managed)


@router.post("/admin/models/{model:path}/unload")
async def unload_model(model: str, catalog: CurrentCatalog) -> ModelStatus:
    """Waits for its running requests. The next request for it loads it again."""
    try:
        await catalog.machine.unload_when_idle(managed := _find(catalog, model))
    except TimeoutError:
        message = f"The model {quoted(model)} still has running requests, and stays loaded."
        raise GatewayError(message, kind="conflict", code="model_busy") from None
    return await status_of(catalog, managed)


@asynccontextmanager
async def loaded(managed: ManagedModel) -> AsyncIterator[ServedModel]:
    try:
        served = await managed.acquire(at_once=True)
    except LoadError as error:
        raise unavailable(f"The model {managed.name!r} cannot be loaded: {error}.") from error
    try:
        yield served
    finally:
        managed.release()


def worded(id_: str, progress: Progress) -> AddingStatus:
    status, file, completed, total = progress
    return AddingStatus(id=id_, status=status, file=file, completed=completed, total=total)


def _find(catalog: Catalog, name: str) -> ManagedModel:
    if (target := catalog.find(name)).adapter:
        message = f"{quoted(name)} is an adapter of the model {target.model.name!r}."
        raise GatewayError(f"{message} See /v1/unload_lora_adapter.", param="model")
    return target.model


async def status_of(catalog: Catalog, managed: ManagedModel) -> ModelStatus:
    cache, active = None, 0
    if served := managed.served:
        await served.inspect()
        active = min(served.load.active, managed.queue.total)
        cache = CacheStatus(
            bytes_per_token=served.info.cache_bytes_per_token,
            capacity_tokens=served.load.cache_capacity,
            running_tokens=served.load.cache_running,
            parked_tokens=served.load.cache_parked,
        )
    is_idle, info = managed.served and not managed.users, managed.info
    return ModelStatus(
        **(await card(Target(managed.name, managed), managed.name)).model_dump(),
        source=managed.settings.source,
        error=str(managed.failure) if managed.failure else None,
        memory_bytes=managed.memory_bytes,
        gpu_bytes=info.gpu_bytes if info and managed.memory_bytes else 0,
        plan=PlanStatus(**asdict(info.plan)) if info and info.plan else None,
        active_requests=active,
        queued_requests=managed.queue.total - active,
        idle_seconds=round(time.monotonic() - managed.last_used, 1) if is_idle else None,
        cache=cache if cache and cache.capacity_tokens else None,
        replicas=managed.replicas,
        aliases=managed.aliases,
        is_added=managed.name not in catalog.configured.models,
        settings=managed.settings.model_dump(
            mode="json", exclude_defaults=True, exclude=_NOT_SHOWN
        ),
        adapters=[
            AdapterStatus(name=name, path=each.spec.path, scale=each.spec.scale)
            for name, each in catalog.adapters.items()
            if each.base is managed
        ],
    )
