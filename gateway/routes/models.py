"""GET /v1/models"""

from gateway.call import CurrentCall
from gateway.catalog import ServedModel
from gateway.routes.base import new_router
from schemas.models import Model, ModelList

router = new_router("any key")


@router.get("/v1/models")
async def list_models(call: CurrentCall) -> ModelList:
    call.catalog.check_loaded()
    models = map(call.find, call.catalog.permitted(call.account.key.models))
    return ModelList(
        data=[_card(m, name) for m in models for name in (m.name, *m.settings.aliases)]
    )


@router.get("/v1/models/{model:path}")
async def retrieve_model(model: str, call: CurrentCall) -> Model:
    return _card(call.find(model), model)


def _card(model: ServedModel, name: str) -> Model:
    info = model.info
    return Model(
        id=name,
        created=model.created,
        alias_of=None if name == model.name else model.name,
        task=info.task,
        backend=info.backend,
        device=info.device,
        architecture=info.architecture,
        parameters=info.parameters,
        bytes=info.size_bytes,
        quantization=info.quantization,
        context=info.context,
        dimensions=info.dimensions,
    )
