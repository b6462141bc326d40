"""GET /v1/models, in Anthropic's shape. OpenAI's has the same path, and is the one in /docs."""

import asyncio
from datetime import UTC, datetime
from typing import Annotated

from fastapi import Query

from gateway.errors import GatewayError, quoted
from gateway.http.routing import CurrentAccount, CurrentCatalog, Router
from gateway.models.catalog import Target
from gateway.models.facts import facts_of
from schemas.anthropic.models import ModelInfo, ModelPage, ModelsQuery
from schemas.anthropic.replies import AnthropicError

router = Router("any key", errors=AnthropicError)


@router.get("/v1/models", include_in_schema=False)
async def list_models(
    query: Annotated[ModelsQuery, Query()], account: CurrentAccount, catalog: CurrentCatalog
) -> ModelPage:
    """Those that write text, since this API has no route for the others."""
    permitted = catalog.permitted(account.key.models)
    described = await asyncio.gather(*(facts_of(target.model) for target in permitted))
    targets = {
        name: target
        for target, facts in zip(permitted, described, strict=True)
        if facts.task in (None, "generate")
        for name in target.names
    }
    names = list(targets)
    start = _position(names, query.after_id, "after_id") + 1 if query.after_id else 0
    end = _position(names, query.before_id, "before_id") if query.before_id else None
    within = names[start:end]
    page = within[-query.limit :] if query.before_id else within[: query.limit]
    return ModelPage(
        data=[await _info(targets[name], name) for name in page],
        first_id=page[0] if page else None,
        last_id=page[-1] if page else None,
        has_more=len(within) > query.limit,
    )


@router.get("/v1/models/{model:path}", include_in_schema=False)
async def retrieve_model(model: str, account: CurrentAccount, catalog: CurrentCatalog) -> ModelInfo:
    return await _info(catalog.find(model, account.key.models), model)


def _position(names: list[str], name: str, param: str) -> int:
    if name not in names:
        raise GatewayError(f"`{param}`: {quoted(name)} is not in the list.", param=param)
    return names.index(name)


async def _info(target: Target, name: str) -> ModelInfo:
    context = (await facts_of(target.model)).context
    return ModelInfo(
        id=name,
        display_name=name,
        created_at=datetime.fromtimestamp((target.adapter or target.model).created, UTC),
        max_input_tokens=context,
        max_tokens=context,
    )
