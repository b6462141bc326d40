"""What an API declares, and which API a request is for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.routing import Route
from starlette.types import Scope

from gateway.errors import GatewayError
from gateway.inference.context import RequestContext

if TYPE_CHECKING:
    from gateway.http.routing import Router

# From an error and its usual status, to the status and the body that an API sends for it.
WordError = Callable[[GatewayError, int], tuple[int, BaseModel]]


def bearer_key(headers: Headers) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


@dataclass(frozen=True)
class API:
    routers: Sequence["Router"]
    word_error: WordError
    read_key: Callable[[Headers], str] = bearer_key
    # Shown to a caller whose key is missing or wrong.
    key_header: str = "Authorization: Bearer KEY"
    # Anyone may GET these.
    public_paths: frozenset[str] = frozenset()
    # What is posted to these goes to disk as it comes, and may be as large as `max_file_mb`.
    upload_paths: frozenset[str] = frozenset()


class APIFinder:
    """A key is checked before FastAPI routes a request, so its API has to be known sooner."""

    def __init__(self, apis: Sequence[API]) -> None:
        """The first also answers for paths that no API has."""
        self._default = apis[0]
        self._routes = [
            (route, api)
            for api in apis
            for router in api.routers
            for route in router.routes
            if isinstance(route, Route)
        ]
        self._exact = {(m, r.path): api for r, api in self._routes for m in r.methods or ()}
        self._exact |= {
            (m, p): api for api in apis for p in api.public_paths for m in ("GET", "HEAD")
        }

    def find(self, method: str, path: str) -> API:
        matches = (
            api
            for route, api in self._routes
            if method in (route.methods or ()) and route.path_regex.match(path)
        )
        return self._exact.get((method, path)) or next(matches, self._default)


def api_of(scope: Scope) -> API:
    api: API = scope["state"]["api"]
    return api


def context_of(scope: Scope) -> RequestContext:
    context: RequestContext = scope["state"]["context"]
    return context
