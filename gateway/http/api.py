"""What an API declares, and which API a request is for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING

from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.types import Scope

from gateway.errors import GatewayError
from gateway.http.lazy_route import LazyRoute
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
    # What is posted to these is left unread, for `forms.read_form`.
    upload_paths: frozenset[str] = frozenset()
    # Its clients send this. It wins them a path that an earlier API has too, or that none has.
    own_header: str | None = None
    # Where its clients look for the request's id, if not in `x-request-id`.
    id_header: str | None = None
    # It answers for the paths that start with one of these, and that no API has.
    own_prefixes: tuple[str, ...] = ()

    @cached_property
    def routes(self) -> list[LazyRoute]:
        routes = (each for router in self.routers for each in router.routes)
        return [each for each in routes if isinstance(each, LazyRoute)]

    @cached_property
    def form_paths(self) -> frozenset[str]:
        """`upload_paths`, and those of the inference routes that take an upload."""
        endpoints = (each for router in self.routers for each in router.endpoints)
        return self.upload_paths | {each.path for each in endpoints if each.upload_limit}

    def has_route(self, method: str, path: str) -> bool:
        return any(method in each.methods and each.path_regex.match(path) for each in self.routes)


class APIFinder:
    """A key is checked before FastAPI routes a request, so its API has to be known sooner."""

    def __init__(self, apis: Sequence[API]) -> None:
        """The first also answers for paths that no API has."""
        self._apis = apis
        self._with_headers = [api for api in apis if api.own_header]
        self._exact = {
            (method, route.path): api
            for api in reversed(apis)
            for route in api.routes
            for method in route.methods
        }
        self._exact |= {
            (m, p): api for api in apis for p in api.public_paths for m in ("GET", "HEAD")
        }

    def find(self, method: str, path: str, headers: Headers) -> API:
        named = next((api for api in self._with_headers if api.own_header in headers), None)
        if named and named.has_route(method, path):
            return named
        matches = (api for api in self._apis if api.has_route(method, path))
        owners = (api for api in self._apis if path.startswith(api.own_prefixes))
        return self._exact.get((method, path)) or next(
            chain(matches, owners), named or self._apis[0]
        )


def api_of(scope: Scope) -> API:
    api: API = scope["state"]["api"]
    return api


def context_of(scope: Scope) -> RequestContext:
    context: RequestContext = scope["state"]["context"]
    return context
