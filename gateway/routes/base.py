"""A router whose routes read JSON strictly, and document their errors truly."""

import codecs
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json

from gateway.errors import APIError
from schemas.common import ErrorReply


class _ParsedRequest(Request):
    parsed: Any = None

    async def json(self) -> Any:
        return self.parsed


class _JSONRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def parse_and_handle(original: Request) -> Response:
            # `curl -d` labels its body a form, so the label is not believed.
            headers = [each for each in original.scope["headers"] if each[0] != b"content-type"]
            original.scope["headers"] = [*headers, (b"content-type", b"application/json")]
            request = _ParsedRequest(original.scope, original.receive)
            request.parsed = _parse(await request.body())
            return await handle(request)

        return parse_and_handle if self.body_field else handle


def _parse(body: bytes) -> Any:
    """Unlike the json module, this refuses NaN, lone surrogates and nesting past 200 levels."""
    try:
        return from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        cause = str(error)
        if "hex escape" in cause or "unicode code point" in cause:
            cause = f"a string has a lone surrogate or is not UTF-8 ({cause})"
        raise APIError(f"The body is not valid JSON: {cause}.", code="invalid_json") from error


def new_router() -> APIRouter:
    # Declaring these also stops FastAPI from documenting a 422 that is never sent.
    errors: dict[int | str, dict[str, Any]] = {
        "4XX": {"model": ErrorReply, "description": "The request is at fault."},
        "5XX": {"model": ErrorReply, "description": "The server is busy (503) or has failed."},
    }
    return APIRouter(route_class=_JSONRoute, responses=errors)


def also_streams(chunk: str) -> dict[int | str, dict[str, Any]]:
    """Documents the reply to `stream: true`, whose events hold the schema named `chunk`."""
    schema = {"$ref": f"#/components/schemas/{chunk}"}
    description = "With `stream`, each event's data is a chunk or an error, and the last is [DONE]."
    return {200: {"description": description, "content": {"text/event-stream": {"schema": schema}}}}
