"""A router whose routes are for admins unless it says otherwise, and read JSON strictly."""

import re
from collections.abc import Callable, Coroutine
from typing import Annotated, Any, Literal, TypeVar, get_type_hints

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.routing import BaseRoute

from gateway.accounts.limits import Account
from gateway.accounts.registry import AccountRegistry
from gateway.http.access import check_admin
from gateway.http.api import context_of
from gateway.http.endpoint import Endpoint, Handler, StandIn
from gateway.http.lazy_route import LazyRoute
from gateway.inference.attempt import Attempt
from gateway.inference.parsing import parse_json
from gateway.models.catalog import Catalog
from gateway.models.manager import ModelManager
from gateway.settings import ServerSettings
from gateway.store.threaded import ThreadedStore
from schemas.common import ErrorReply

H = TypeVar("H", bound=Handler)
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
            body, attempt = await request.body(), _attempt_of(request)
            request.parsed = await attempt.prepare(lambda: parse_json(body))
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


class Router(APIRouter):
    def __init__(
        self, callers: Literal["admins", "any key"] = "admins", errors: type[BaseModel] = ErrorReply
    ) -> None:
        # Declaring these also stops FastAPI from documenting a 422 that is never sent.
        failures: dict[int | str, dict[str, Any]] = {
            "4XX": {"model": errors, "description": "The request is at fault."},
            "5XX": {"model": errors, "description": "The server is busy (503) or has failed."},
        }
        route_class = _AdminRoute if callers == "admins" else _JSONRoute
        super().__init__(route_class=route_class, responses=failures)
        self.endpoints: list[Endpoint] = []

    def add_api_route(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        def build() -> BaseRoute:
            router = APIRouter(route_class=self.route_class, responses=self.responses)
            router.add_api_route(path, endpoint, **options)
            return router.routes[0]

        self.routes.append(LazyRoute(path, options.get("methods") or ["GET"], build))

    def inference(
        self,
        path: str,
        operation: str | None,
        *,
        passthrough: Handler | None = None,
        has_token_ids: Callable[[dict[str, Any]], bool] = lambda _: False,
        stand_in: StandIn | None = None,
        upload_limit: str | None = None,
        **documentation: Any,
    ) -> Callable[[H], H]:
        """Declares a POST that reaches a model. Its handler takes `body` and `attempt`."""
        assert self.route_class is _JSONRoute, "inference routes are for any key"

        def declare(handler: H) -> H:
            wire_type = get_type_hints(handler)["body"]
            endpoint = Endpoint(
                path,
                wire_type,
                handler,
                operation,
                passthrough,
                has_token_ids,
                stand_in,
                upload_limit,
            )
            self.endpoints.append(endpoint)
            return self.post(path, **documentation)(handler)

        return declare


def also_streams(chunk: str) -> dict[int | str, dict[str, Any]]:
    """Documents the reply to `stream: true`, whose events hold the schema named `chunk`."""
    schema = {"$ref": f"#/components/schemas/{chunk}"}
    description = "With `stream`, each event's data is a chunk or an error, and the last is [DONE]."
    return {200: {"description": description, "content": {"text/event-stream": {"schema": schema}}}}


def _attempt_of(request: Request) -> Attempt:
    attempt: Attempt = request.app.state.service.attempt(context_of(request.scope))
    return attempt


def _provided(read: Callable[[Request], Any]) -> Any:
    # FastAPI would run a plain function on a thread.
    async def provide(request: Request) -> Any:
        return read(request)

    return Depends(provide)


CurrentAccount = Annotated[Account, _provided(lambda r: context_of(r.scope).account)]
CurrentAttempt = Annotated[Attempt, _provided(_attempt_of)]
CurrentCatalog = Annotated[Catalog, _provided(lambda r: r.app.state.service.catalog)]
CurrentManager = Annotated[ModelManager, _provided(lambda r: r.app.state.models)]
CurrentAccounts = Annotated[AccountRegistry, _provided(lambda r: r.app.state.service.accounts)]
CurrentStore = Annotated[ThreadedStore, _provided(lambda r: r.app.state.service.accounts.store)]
CurrentSettings = Annotated[ServerSettings, _provided(lambda r: r.app.state.service.settings)]
