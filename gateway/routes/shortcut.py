"""Calls the routes that reach a model directly, and checks large bodies off the event loop.

FastAPI's middleware, routing and dependencies are a fifth of a short request's cost. These routes
need none of it: each takes a body and a Call. This is also where a request turns to an upstream,
or to a fallback.
"""

import logging
from collections.abc import Iterable
from functools import partial
from typing import Any, get_type_hints

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.types import Receive, Scope, Send

from backends.errors import BackendError
from gateway.call import Call
from gateway.errors import APIError, as_api_error, renaming
from gateway.models.catalog import Target
from gateway.routes.base import parse_json
from gateway.upstreams.failures import UpstreamError
from gateway.upstreams.relay import TASKS, Relay

log = logging.getLogger(__name__)


class Shortcut:
    def __init__(self, api: FastAPI, routers: Iterable[APIRouter]) -> None:
        """The routers are for any key, and `api` has them too, to document them."""
        self._api = api
        self._routes = {
            route.path: (route, get_type_hints(route.endpoint)["body"])
            for router in routers
            for route in router.routes
            if isinstance(route, APIRoute) and "body" in get_type_hints(route.endpoint)
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST" or scope["path"] not in self._routes:
            await self._api(scope, receive, send)
            return
        try:
            response = await self._answer(scope, (await receive())["body"])
        except Exception as error:
            refusal = as_api_error(error)
            if refusal.reply.error.code == "internal_error":
                log.exception("a request failed")
            response = refusal.response()
        await response(scope, receive, send)

    async def _answer(self, scope: Scope, data: bytes) -> Response:
        scope.update(app=self._api, route=self._routes[scope["path"]][0])
        call = Call(Request(scope))
        fields = await call.prepare(partial(parse_json, data), is_simple=True)
        name = fields.get("model") if isinstance(fields, dict) else None
        targets = call.catalog.route(name, call.account.key.models)
        target = targets[0] if targets else None
        for following in (
            targets[1:] if targets[1:] and _suits_any_model(scope["path"], fields) else []
        ):
            try:
                return await self._attempt(scope["path"], call, target, fields)
            except (APIError, BackendError) as failure:
                error = as_api_error(failure)
                if error.status < 500 and not (
                    isinstance(error, UpstreamError) and error.status == 429
                ):
                    raise
                await _abandon(call, error)
            is_rated, call = call.ticket.is_rated, Call(Request(scope))
            call.ticket.is_rated = is_rated
            target, fields = following, fields | {"model": following.id}
        return await self._attempt(scope["path"], call, target, fields)

    async def _attempt(self, path: str, call: Call, target: Target | None, fields: Any) -> Response:
        if target and target.resident.upstream and path in TASKS:
            return await Relay(call, target, path, fields).respond()
        route, wire_type = self._routes[path]
        with renaming({}):
            body = await call.prepare(partial(wire_type.model_validate, fields), is_simple=True)
        reply: Response | BaseModel = await route.endpoint(body, call)
        if isinstance(reply, Response):
            return reply
        return Response(reply.model_dump_json(), media_type="application/json")


def _suits_any_model(path: str, fields: dict[str, Any]) -> bool:
    """Token ids mean something else to another model."""
    prompt = fields.get("prompt")
    has_ids = isinstance(prompt, list) and not all(isinstance(each, str) for each in prompt[:1])
    return not (
        has_ids or "token" in path or fields.get("logit_bias") or fields.get("stop_token_ids")
    )


async def _abandon(call: Call, error: APIError) -> None:
    visit = call.visit
    log.warning("%s: trying a fallback after status %d", visit.model, error.status)
    visit.error = error.reply.error.code
    await call.close()
    visit.error = visit.work = None
