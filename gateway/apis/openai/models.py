"""GET /v1/models"""

import asyncio

from gateway.http.routing import (
    CurrentAccount,
    CurrentCatalog,
    Router,
)
from gateway.models.catalog import Target
from gateway.models.facts import facts_of
from schemas.openai.models import Model, ModelList

_SAME_NAMES = (
    "task",
    "backend",
    "architecture",
    "parameters",
    "quantization",
    "context",
    "dimensions",
    "tool_format",
    "thinking",
    "capabilities",
)

router = Router("any key")


@router.get("/v1/models")
async def list_models(account: CurrentAccount, catalog: CurrentCatalog) -> ModelList:
    targets = catalog.permitted(account.key.models)
    cards = (card(target, name) for target in targets for name in target.names)
    return ModelList(data=await asyncio.gather(*cards))


@router.get("/v1/models/{model:path}")
async def retrieve_model(model: str, account: CurrentAccount, catalog: CurrentCatalog) -> Model:
    return await card(catalog.find(model, account.key.models), model)


async def card(target: Target, name: str) -> Model:
    managed, facts = target.model, await facts_of(target.model)
    return Model(
        id=name,
        created=(target.adapter or managed).created,
        alias_of=None if name == target.id else target.id,
        parent=managed.name if target.adapter else None,
        state=managed.state,
        device=managed.info.device if managed.info else None,
        bytes=facts.size_bytes,
        voices=list(facts.voices) or None,
        context_length=facts.context,
        context_window=facts.context,
        max_context_length=facts.context,
        max_model_len=facts.context,
        **{field: getattr(facts, field) for field in _SAME_NAMES},
    )
