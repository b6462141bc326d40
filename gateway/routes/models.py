"""GET /v1/models"""

from gateway.call import CurrentCall
from gateway.models.catalog import Target
from gateway.routes.base import new_router
from schemas.models import Model, ModelList

_SAME_NAMES = (
    "task",
    "backend",
    "device",
    "architecture",
    "parameters",
    "quantization",
    "context",
    "dimensions",
)

router = new_router("any key")


@router.get("/v1/models")
async def list_models(call: CurrentCall) -> ModelList:
    targets = call.catalog.permitted(call.account.key.models)
    return ModelList(data=[card(target, name) for target in targets for name in target.names])


@router.get("/v1/models/{model:path}")
async def retrieve_model(model: str, call: CurrentCall) -> Model:
    return card(call.catalog.find(model, call.account.key.models), model)


def card(target: Target, name: str) -> Model:
    resident, info = target.resident, target.resident.info
    own = {"backend": "openai", "context": resident.settings.context} if resident.upstream else {}
    return Model(
        id=name,
        created=(target.adapter or resident).created,
        alias_of=None if name == target.id else target.id,
        parent=resident.name if target.adapter else None,
        state=resident.state,
        bytes=info.size_bytes if info else None,
        **{field: getattr(info, field, None) for field in _SAME_NAMES} | own,
    )
