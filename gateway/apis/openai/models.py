"""GET /v1/models"""

from gateway.http.routing import new_router
from gateway.inference.attempt import CurrentCall
from gateway.models.catalog import Target
from schemas.openai.models import Model, ModelList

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
    managed, info = target.model, target.model.info
    own = {"backend": "openai", "context": managed.settings.context} if managed.upstream else {}
    return Model(
        id=name,
        created=(target.adapter or managed).created,
        alias_of=None if name == target.id else target.id,
        parent=managed.name if target.adapter else None,
        state=managed.state,
        bytes=info.size_bytes if info else None,
        **{field: getattr(info, field, None) for field in _SAME_NAMES} | own,
    )
