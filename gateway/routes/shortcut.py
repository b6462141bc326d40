"""Calls the routes that reach a model directly, and checks large bodies off the event loop.

FastAPI's middleware, routing and dependencies are a fifth of a short request's cost. These routes
need none of it: each takes a body and a Call.
"""

import logging
from collections.abc import Iterable
from typing import get_type_hints

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from starlette.types import Receive, Scope, Send

from gateway.call import Call
from gateway.errors import as_api_error, from_validation
from gateway.routes.base import parse_json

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
        route, wire_type = self._routes[scope["path"]]
        scope.update(app=self._api, route=route)
        call = Call(Request(scope))
        try:
            body = await call.prepare(
                lambda: wire_type.model_validate(parse_json(data)), is_simple=True
            )
        except ValidationError as error:
            raise from_validation(error.errors(include_input=False)[0]) from None
        reply: Response | BaseModel = await route.endpoint(body, call)
        if isinstance(reply, Response):
            return reply
        return Response(reply.model_dump_json(), media_type="application/json")
