"""Sends each request to its route.

Inference routes are called directly, since FastAPI's middleware, routing and dependencies would be
a fifth of a short request's cost. FastAPI documents them, and serves all other routes.
"""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from backends.errors import BackendError
from gateway.errors import (
    GatewayError,
    HTTPError,
    StoreError,
    as_gateway_error,
    from_validation,
    quoted,
)
from gateway.http.api import API, context_of
from gateway.http.bodies import until_hang_up
from gateway.http.endpoint import Endpoint
from gateway.http.errors import error_response
from gateway.http.forms import form_fields
from gateway.http.replies import Binary, Sendable, Stream
from gateway.http.streaming import BinaryResponse, StreamResponse
from gateway.inference.service import InferenceService


class Dispatcher:
    def __init__(self, apis: Sequence[API], others: FastAPI, service: InferenceService) -> None:
        self._others, self._service = others, service
        routers = [router for api in apis for router in api.routers]
        self._endpoints = {each.path: each for router in routers for each in router.endpoints}
        # A handler for Exception alone would also log each as a crash.
        expected = GatewayError, BackendError, StoreError, RequestValidationError, HTTPException
        for kind in (*expected, Exception):
            others.add_exception_handler(kind, _handle_error)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST" or (endpoint := self._endpoints.get(scope["path"])) is None:
            await self._others(scope, receive, send)
            return
        async with AsyncExitStack() as stack:
            try:
                data = await self._read(endpoint, Request(scope, receive), stack)
                reply = await endpoint.answer(self._service, context_of(scope), data)
                response = self._response(reply)
            except Exception as failure:
                response = error_response(scope, as_gateway_error(failure))
            await response(scope, receive, send)

    async def _read(
        self, endpoint: Endpoint, request: Request, stack: AsyncExitStack
    ) -> bytes | dict[str, Any]:
        """An upload is kept, and its sender watched, until `stack` closes."""
        if (setting := endpoint.upload_limit) is None:
            return bytes((await request.receive())["body"])
        context_of(request.scope).route = endpoint.path
        megabytes = getattr(self._service.settings, setting)
        fields = await stack.enter_async_context(form_fields(request, megabytes, setting))
        await stack.enter_async_context(until_hang_up(request.receive))
        return fields

    def _response(self, reply: Sendable) -> ASGIApp:
        if isinstance(reply, Stream):
            return StreamResponse(reply, self._service.settings.heartbeat_seconds)
        if isinstance(reply, Binary):
            return BinaryResponse(reply)
        if isinstance(reply.body, str):
            return Response(reply.body, 200, reply.headers, reply.media_type)
        return StreamingResponse(reply.body, 200, reply.headers, reply.media_type)


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = _from_routing(request, error)
    elif isinstance(error, RequestValidationError):
        # FastAPI's locations start with where the value came from: the body or the query.
        problem = error.errors()[0]
        error = from_validation({**problem, "loc": problem["loc"][1:]})
    return error_response(request.scope, as_gateway_error(error))


def _from_routing(request: Request, error: HTTPException) -> GatewayError:
    route = quoted(f"{request.method} {request.scope['path']}")
    if error.status_code == 404:
        hint = "The base URL ends in /v1 for OpenAI's clients, but not for Anthropic's or Ollama's"
        message = f"There is no route {route}. {hint}. /docs lists the routes."
        return GatewayError(message, kind="not_found", code="unknown_url")
    allowed = (error.headers or {}).get("Allow")
    message = f"{route}: {error.detail}." + (f" Use {allowed}." if allowed else "")
    return HTTPError(message, error.status_code, "bad_request", error.headers)
