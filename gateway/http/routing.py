"""A router whose routes are for admins unless it says otherwise, and read JSON strictly."""

import codecs
import re
from collections.abc import Callable, Coroutine
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json

from gateway.accounts.registry import AccountRegistry
from gateway.errors import APIError
from gateway.http.access import check_admin
from gateway.models.catalog import Catalog
from schemas.common import ErrorReply
from schemas.tgi import TGIError

_BRACKETS = re.compile(rb"(?:\[\]|%5B%5D)=", re.IGNORECASE)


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
            request.parsed = parse_json(await request.body())
            return await handle(request)

        return parse_and_handle if self.body_field else handle


class _AdminRoute(_JSONRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def check_and_handle(request: Request) -> Response:
            check_admin(request.scope)
            # The SDK writes a list as name[]=a&name[]=b.
            query = _BRACKETS.sub(b"=", request.scope["query_string"])
            request.scope["query_string"] = query
            return await handle(request)

        return check_and_handle


def parse_json(body: bytes, what: str = "The body") -> Any:
    """Unlike the json module, this refuses NaN, lone surrogates and nesting past 200 levels."""
    try:
        return from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        cause = str(error)
        if "hex escape" in cause or "unicode code point" in cause:
            cause = f"a string has a lone surrogate or is not UTF-8 ({cause})"
        raise APIError(f"{what} is not valid JSON: {cause}.", code="invalid_json") from error


def new_router(
    callers: Literal["admins", "any key"] = "admins", errors: Literal["openai", "tgi"] = "openai"
) -> APIRouter:
    # Declaring these also stops FastAPI from documenting a 422 that is never sent.
    shape = TGIError if errors == "tgi" else ErrorReply
    failures: dict[int | str, dict[str, Any]] = {
        "4XX": {"model": shape, "description": "The request is at fault."},
        "5XX": {"model": shape, "description": "The server is busy (503) or has failed."},
    }
    if callers == "admins":
        return APIRouter(route_class=_AdminRoute, responses=failures)
    return APIRouter(route_class=_JSONRoute, responses=failures)


def also_streams(chunk: str) -> dict[int | str, dict[str, Any]]:
    """Documents the reply to `stream: true`, whose events hold the schema named `chunk`."""
    schema = {"$ref": f"#/components/schemas/{chunk}"}
    description = "With `stream`, each event's data is a chunk or an error, and the last is [DONE]."
    return {200: {"description": description, "content": {"text/event-stream": {"schema": schema}}}}


async def _catalog(request: Request) -> Any:
    return request.app.state.catalog


async def _directory(request: Request) -> Any:
    return request.app.state.accounts


CurrentCatalog = Annotated[Catalog, Depends(_catalog)]
CurrentDirectory = Annotated[AccountRegistry, Depends(_directory)]
