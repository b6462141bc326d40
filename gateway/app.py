"""Puts the routes and the middleware together."""

import asyncio
from collections.abc import Awaitable
from functools import cached_property
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from backends.errors import ConfigError
from gateway.accounts.cached_prompts import CachedPrompts
from gateway.accounts.limits import RATE_HEADERS
from gateway.accounts.registry import AccountRegistry
from gateway.apis.openai.batch_lines import answer_line
from gateway.apis.registry import APIS
from gateway.batches import lines
from gateway.batches.line_runner import LineRunner
from gateway.batches.runner import Runner
from gateway.http.access import Guard, browser_check, key_check
from gateway.http.api import APIFinder
from gateway.http.bodies import WhileConnected
from gateway.http.dispatch import Dispatcher
from gateway.http.replies import OMITTED_TOOLS_HEADER, UNENFORCED_HEADER
from gateway.http.tracking import Tracking
from gateway.inference.context import Observer
from gateway.inference.service import InferenceService
from gateway.models.catalog import Catalog
from gateway.models.manager import ModelManager
from gateway.models.reloading import Reloader
from gateway.settings import ServerSettings
from gateway.store import files, responses
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.recent import RecentRequests
from gateway.telemetry.request_log import log_request
from schemas.openai.chat import ChatChunk

_SWEEP_SECONDS = 60
_EXPOSED_HEADERS = [
    "x-request-id",
    "request-id",
    "retry-after",
    "x-should-retry",
    UNENFORCED_HEADER,
    OMITTED_TOOLS_HEADER,
    *RATE_HEADERS,
]


class _API(FastAPI):
    def openapi(self) -> dict[str, Any]:
        return self._document

    @cached_property
    def _document(self) -> dict[str, Any]:
        """Adds what FastAPI cannot see: the key, which middleware checks, and stream chunks."""
        routes = [each.built for api in APIS for each in api.routes]
        document = get_openapi(title=self.title, version=self.version, routes=routes)
        chunk = ChatChunk.model_json_schema(
            ref_template="#/components/schemas/{model}", mode="serialization"
        )
        components = document["components"]
        components["schemas"] = chunk.pop("$defs") | {"ChatChunk": chunk} | components["schemas"]
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
        return document


class Gateway:
    def __init__(
        self,
        settings: ServerSettings,
        catalog: Catalog,
        accounts: AccountRegistry,
        reloader: Reloader | None = None,
    ) -> None:
        api, service = create_api(), InferenceService(settings, catalog, accounts)
        api.state.service, api.state.metrics = service, Metrics(catalog)
        api.state.recent = recent = RecentRequests()
        observers = [api.state.metrics.observe, recent.observe, log_request]
        observers += _tracing(settings.otlp_endpoint)
        api.state.batches = self.batches = Runner(LineRunner(service, answer_line, observers))
        api.state.models = self.models = ModelManager(catalog, accounts.store)
        api.state.reloader = reloader = reloader or Reloader(catalog, lambda: catalog.configured)
        self._service, self._dispatcher = service, Dispatcher(APIS, api, service)
        self._guard_anew()
        reloader.on_server_change = self._guard_anew
        self.app: ASGIApp = Tracking(self._pass_on, APIFinder(APIS), observers)
        # For a request that is refused before its path has been read.
        self.word_error = APIS[0].word_error
        self._store, self._prompts = accounts.store, CachedPrompts(settings, accounts)

    def _guard_anew(self) -> None:
        """The middleware reads its settings when it is built, and a reload may change them."""
        self._routes = _guarded(self._dispatcher, self._service)

    def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return self._routes(scope, receive, send)

    async def keep_sweeping(self) -> None:
        expired = responses.remove_some_expired, files.remove_some_expired
        while True:
            await self._store.sweep(*expired, lines.remove_some_finished)
            await self._prompts.sweep()
            await asyncio.sleep(_SWEEP_SECONDS)


def create_app(settings: ServerSettings, catalog: Catalog, accounts: AccountRegistry) -> ASGIApp:
    return Gateway(settings, catalog, accounts).app


def _guarded(app: ASGIApp, service: InferenceService) -> ASGIApp:
    """From the inside out. A browser's preflight carries no key, so CORS is outside that check."""
    settings, accounts = service.settings, service.accounts
    # The key is checked before a body is taken in, and again after, as that can take any time.
    app = Guard(app, check := key_check(settings, accounts))
    app = Guard(WhileConnected(app, service), check)
    if settings.cors_origins:
        app = CORSMiddleware(
            app,
            allow_origins=settings.cors_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=_EXPOSED_HEADERS,
        )
    return Guard(app, browser_check(settings, accounts))


def create_api() -> FastAPI:
    api = _API(
        title="Hearthgate",
        version=version("hearthgate"),
        # The console serves these pages, without a CDN.
        docs_url=None,
        redoc_url=None,
        # FastAPI would hand failed requests, and so prompts, to any OpenTelemetry provider.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    api.router.routes += [route for each in APIS for route in each.routes]
    return api


def _tracing(endpoint: str | None) -> list[Observer]:
    if endpoint is None:
        return []
    try:
        from gateway.telemetry.tracing import Tracing
    except ImportError as error:
        fix = 'make install EXTRAS=otel, or pip install ".[otel]"'
        raise ConfigError(f"`otlp_endpoint` needs the otel extra: {fix}") from error
    return [Tracing(endpoint).observe]
