"""GET /v1/models"""

from gateway.http.routing import (
    CurrentAccount,
    CurrentCatalog,
    Router,
)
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

router = Router("any key")


@router.get("/v1/models")
async def list_models(account: CurrentAccount, catalog: CurrentCatalog) -> ModelList:
    targets = catalog.permitted(account.key.models)
    return ModelList(data=[card(target, name) for target in targets for name in target.names])


@router.get("/v1/models/{model:path}")
async def retrieve_model(model: str, account: CurrentAccount, catalog: CurrentCatalog) -> Model:
    return card(catalog.find(model, account.key.models), model)


def card(target: Target, name: str) -> Model:
    managed, info = target.model, target.model.info
    own = {"backend": "openai", "context": managed.settings.context} if managed.upstream else {}
    if info and info.task == "generate" and managed.served and not managed.served.chat.problem:
        reply = managed.served.chat.reply
        own |= {"tool_format": reply.tool_format.name, "thinking": reply.thinking_style}
    return Model(
        id=name,
        created=(target.adapter or managed).created,
        alias_of=None if name == target.id else target.id,
        parent=managed.name if target.adapter else None,
        state=managed.state,
        bytes=info.size_bytes if info else None,
        **{field: getattr(info, field, None) for field in _SAME_NAMES} | own,
    )
