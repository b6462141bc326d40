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

from gateway.errors import as_api_error, renaming
from gateway.http.routing import parse_json
from gateway.inference.attempt import Call
from gateway.inference.service import with_fallbacks
from gateway.inference.upstream.relay import TASKS, Relay
from gateway.models.catalog import Target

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
        return await with_fallbacks(partial(self._attempt, scope["path"]), call, fields)

    async def _attempt(self, path: str, call: Call, target: Target | None, fields: Any) -> Response:
        if target and target.model.upstream and path in TASKS:
            return await Relay(call, target, path, fields).respond()
        route, wire_type = self._routes[path]
        with renaming({}):
            body = await call.prepare(partial(wire_type.model_validate, fields), is_simple=True)
        reply: Response | BaseModel = await route.endpoint(body, call)
        if isinstance(reply, Response):
            return reply
        return Response(reply.model_dump_json(), media_type="application/json")
