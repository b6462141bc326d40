"""/admin/models"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from backends.errors import LoadError
from gateway.errors import APIError, quoted, unavailable
from gateway.models.catalog import Catalog, Target
from gateway.models.resident import Resident
from gateway.models.served import ServedModel
from gateway.routes.base import CurrentCatalog, new_router
from gateway.routes.models import card
from schemas.admin import (
    AdapterStatus,
    CacheStatus,
    ModelStatus,
    ModelStatusList,
    Tensor,
    TensorList,
)

router = new_router()


@router.get("/admin/models")
async def list_model_states(catalog: CurrentCatalog) -> ModelStatusList:
    states = await asyncio.gather(*(_status(catalog, each) for each in catalog.residents.values()))
    used, budget = catalog.machine.memory_bytes, catalog.machine.settings.memory_budget
    return ModelStatusList(data=states, memory_bytes=used, memory_budget=budget)


@router.get("/admin/models/{model:path}/tensors")
async def list_tensors(model: str, catalog: CurrentCatalog) -> TensorList:
    if (info := _find(catalog, model).info) is None:
        raise APIError(f"The model {quoted(model)} has not been loaded yet. Load it first.")
    return TensorList(
        data=[
            Tensor(name=each.name, shape=list(each.shape), dtype=each.dtype, bytes=each.size_bytes)
            for each in info.tensors
        ]
    )


@router.get("/admin/models/{model:path}")
async def retrieve_model_state(model: str, catalog: CurrentCatalog) -> ModelStatus:
    return await _status(catalog, _find(catalog, model))


@router.post("/admin/models/{model:path}/load")
async def load_model(model: str, catalog: CurrentCatalog) -> ModelStatus:
    """Answers when it is loaded."""
    async with loaded(resident := _find(catalog, model)):
        return await _status(catalog, resident)


@router.post("/admin/models/{model:path}/unload")
async def unload_model(model: str, catalog: CurrentCatalog) -> ModelStatus:
    """Waits for its running requests. The next request for it loads it again."""
    try:
        await catalog.machine.unload_when_idle(resident := _find(catalog, model))
    except TimeoutError:
        message = f"The model {quoted(model)} still has running requests, and stays loaded."
        raise APIError(message, status=409, code="model_busy") from None
    return await _status(catalog, resident)


@asynccontextmanager
async def loaded(resident: Resident) -> AsyncIterator[ServedModel]:
    try:
        served = await resident.acquire(at_once=True)
    except LoadError as error:
        raise unavailable(f"The model {resident.name!r} cannot be loaded: {error}.") from error
    try:
        yield served
    finally:
        resident.release()


def _find(catalog: Catalog, name: str) -> Resident:
    if (target := catalog.find(name)).adapter:
        message = f"{quoted(name)} is an adapter of the model {target.resident.name!r}."
        raise APIError(f"{message} See /v1/unload_lora_adapter.", param="model")
    return target.resident


async def _status(catalog: Catalog, resident: Resident) -> ModelStatus:
    cache, active = None, 0
    if served := resident.served:
        await served.inspect()
        active = min(served.load.active, resident.queue.total)
        cache = CacheStatus(
            bytes_per_token=served.info.cache_bytes_per_token,
            capacity_tokens=served.load.cache_capacity,
            running_tokens=served.load.cache_running,
            parked_tokens=served.load.cache_parked,
        )
    is_idle = resident.served and not resident.users
    return ModelStatus(
        **card(Target(resident.name, resident), resident.name).model_dump(),
        source=resident.settings.source,
        error=str(resident.failure) if resident.failure else None,
        memory_bytes=resident.memory_bytes,
        active_requests=active,
        queued_requests=resident.queue.total - active,
        idle_seconds=round(time.monotonic() - resident.last_used, 1) if is_idle else None,
        cache=cache if cache and cache.capacity_tokens else None,
        replicas=resident.replicas,
        adapters=[
            AdapterStatus(name=name, path=each.spec.path, scale=each.spec.scale)
            for name, each in catalog.adapters.items()
            if each.base is resident
        ],
    )
