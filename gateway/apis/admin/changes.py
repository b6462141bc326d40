"""POST /admin/models, DELETE /admin/models/ID and POST /admin/reload"""

from collections.abc import AsyncIterator, Sequence

from fastapi import Request, Response
from pydantic import BaseModel

from backends.artifacts.sources import Source
from gateway.apis.admin.models import status_of, worded
from gateway.apis.openai.replies import CHUNKS
from gateway.http.replies import Stream
from gateway.http.routing import CurrentManager, CurrentSettings, Router
from gateway.http.streaming import StreamResponse
from gateway.models.files import Progress
from gateway.models.manager import ModelManager
from gateway.models.reloading import Reloader
from schemas.admin import AddingStatus, ModelStatus, NewModel, Reloaded, RemovedModel

router = Router()


@router.post("/admin/models", response_model=ModelStatus)
async def add_model(
    body: NewModel, manager: CurrentManager, settings: CurrentSettings
) -> ModelStatus | Response:
    """Downloads it, loads it once, and then serves it. Hanging up abandons it.

    With `stream`, events give its progress, and the last has the status `ready` and the `model`.
    """
    id_ = body.id or _short_name(body.source)
    steps = manager.add(id_, {"source": body.source} | (body.model_extra or {}))
    if body.stream:
        stream = Stream(
            _events(id_, steps, manager),
            CHUNKS,
            heartbeat=lambda: [worded(id_, manager.adding[id_])] if id_ in manager.adding else [],
        )
        return StreamResponse(stream, settings.heartbeat_seconds)
    async for _ in steps:
        pass
    return await status_of(manager.catalog, manager.catalog.find(id_).model)


@router.delete("/admin/models/{model:path}")
async def remove_model(model: str, manager: CurrentManager, files: bool = False) -> RemovedModel:
    """Answers once its running requests have ended. `files` also frees what was downloaded."""
    return RemovedModel(id=model, freed_bytes=await manager.remove(model, files))


@router.post("/admin/reload")
async def reload_settings(request: Request) -> Reloaded:
    """Applies the settings file as it is now, or refuses it with a 400."""
    reloader: Reloader = request.app.state.reloader
    return await reloader.reload()


async def _events(
    id_: str, steps: AsyncIterator[Progress], manager: ModelManager
) -> AsyncIterator[Sequence[BaseModel]]:
    async for progress in steps:
        yield [worded(id_, progress)]
    model = await status_of(manager.catalog, manager.catalog.find(id_).model)
    yield [AddingStatus(id=id_, status="ready", model=model)]


def _short_name(source: str) -> str:
    parsed = Source.parse(source)
    name = parsed.location.rstrip("/").rpartition("/")[2].removesuffix(".gguf")
    return f"{name}:{parsed.quant.upper()}" if parsed.quant else name
