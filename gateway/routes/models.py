"""GET /v1/models and GET /health"""

from gateway.call import CurrentCatalog
from gateway.catalog import ServedModel
from gateway.routes.base import new_router
from schemas.models import Health, Model, ModelList

router = new_router()


@router.get("/v1/models")
async def list_models(catalog: CurrentCatalog) -> ModelList:
    catalog.check_loaded()
    models = catalog.models.values()
    return ModelList(
        data=[_card(m, name) for m in models for name in (m.name, *m.settings.aliases)]
    )


@router.get("/v1/models/{model:path}")
async def retrieve_model(model: str, catalog: CurrentCatalog) -> Model:
    return _card(catalog.find(model), model)


@router.head("/health", include_in_schema=False)
@router.get("/health", openapi_extra={"security": []})
async def health(catalog: CurrentCatalog) -> Health:
    """200 only when every model can answer. Needs no key."""
    catalog.check_health()
    return Health()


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
