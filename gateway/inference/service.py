"""Tries a request on its model, and then on that model's fallbacks."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Request, Response

from backends.errors import BackendError
from gateway.errors import APIError, as_api_error
from gateway.inference.attempt import Call
from gateway.models.catalog import Target
from gateway.models.upstream_errors import UpstreamError

log = logging.getLogger(__name__)

# The target is None where the body names no model that the key may use.
Attempt = Callable[[Call, Target | None, Any], Awaitable[Response]]


async def with_fallbacks(attempt: Attempt, call: Call, fields: Any) -> Response:
    name = fields.get("model") if isinstance(fields, dict) else None
    if not (targets := call.catalog.route(name, call.account.key.models)):
        return await attempt(call, None, fields)
    target, *fallbacks = targets
    if fallbacks and _has_token_ids(call.visit.route, fields):
        fallbacks = []
    for following in fallbacks:
        try:
            return await attempt(call, target, fields)
        except (APIError, BackendError) as failure:
            if not _is_the_models_fault(error := as_api_error(failure)):
                raise
            call = await _start_afresh(call, error)
        target, fields = following, fields | {"model": following.id}
    return await attempt(call, target, fields)


def _is_the_models_fault(error: APIError) -> bool:
    return error.status >= 500 or (isinstance(error, UpstreamError) and error.status == 429)


def _has_token_ids(route: str, fields: dict[str, Any]) -> bool:
    """They mean something else to another model."""
    prompt = fields.get("prompt")
    in_prompt = isinstance(prompt, list) and not all(isinstance(each, str) for each in prompt[:1])
    in_options = fields.get("logit_bias") or fields.get("stop_token_ids")
    return bool(in_prompt or in_options or "token" in route)


async def _start_afresh(call: Call, error: APIError) -> Call:
    visit = call.visit
    log.warning("%s: trying a fallback after status %d", visit.model, error.status)
    visit.error = error.reply.error.code
    await call.close()
    visit.error = visit.work = None
    fresh = Call(Request(visit.scope))
    fresh.ticket.is_rated = call.ticket.is_rated
    return fresh
