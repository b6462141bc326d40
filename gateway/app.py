"""Puts the routes and the middleware together."""

from collections.abc import Callable, Coroutine
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from backends.errors import ConfigError
from gateway.accounts.limits import RATE_HEADERS
from gateway.accounts.registry import AccountRegistry
from gateway.apis.admin import adapters, keys, operations
from gateway.apis.admin import models as admin_models
from gateway.apis.console import routes as console
from gateway.apis.extensions import decisions, own_usage, rerank, tokenizer
from gateway.apis.openai import batches, embeddings, files, models, usage
from gateway.apis.openai.chat import routes as chat
from gateway.apis.openai.completions import routes as completions
from gateway.apis.openai.responses import routes as responses
from gateway.apis.tgi import routes as tgi
from gateway.batches.requests import Desk
from gateway.batches.runner import Runner
from gateway.http.access import Guard, browser_check, key_check
from gateway.http.bodies import WhileConnected
from gateway.http.dispatch import Shortcut
from gateway.http.errors import install_error_handlers
from gateway.inference.context import Observer, Visits
from gateway.inference.generation import UNENFORCED_HEADER
from gateway.models.catalog import Catalog
from gateway.settings import ServerSettings
from gateway.store.threaded import keep_sweeping
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.request_log import log_visit
from schemas.openai.chat import ChatChunk

_MODEL_ROUTES = (chat, completions, responses, decisions, embeddings, rerank, tgi, tokenizer)
_ROUTES = (
    *(*_MODEL_ROUTES, files, batches, models, own_usage),
    *(usage, keys, admin_models, adapters, operations, console),
)
_EXPOSED_HEADERS = [
    "x-request-id",
    "retry-after",
    "x-should-retry",
    UNENFORCED_HEADER,
    *RATE_HEADERS,
]


class _API(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Adds what FastAPI cannot see: the key, which middleware checks, and stream chunks."""
        document = super().openapi()
        chunk = ChatChunk.model_json_schema(
            ref_template="#/components/schemas/{model}", mode="serialization"
        )
        components = document["components"]
        components["schemas"] = chunk.pop("$defs") | {"ChatChunk": chunk} | components["schemas"]
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
        return document


class Service(NamedTuple):
    app: ASGIApp
    batches: Runner
    sweep: Callable[[], Coroutine[None, None, None]]


def create_app(settings: ServerSettings, catalog: Catalog, accounts: AccountRegistry) -> ASGIApp:
    return create_service(settings, catalog, accounts).app


def create_service(
    settings: ServerSettings, catalog: Catalog, accounts: AccountRegistry
) -> Service:
    api = create_api()
    api.state.settings = settings
    api.state.catalog = catalog
    api.state.accounts = accounts
    api.state.metrics = metrics = Metrics(catalog)
    observers = [metrics.observe, log_visit, *_tracing(settings.otlp_endpoint)]
    routes = Shortcut(api, [each.router for each in _MODEL_ROUTES])
    api.state.batches = runner = Runner(Desk(routes, observers, accounts, catalog))
    app = Visits(_guarded(routes, settings, accounts), observers)
    return Service(app, runner, partial(keep_sweeping, accounts))


def _guarded(app: ASGIApp, settings: ServerSettings, accounts: AccountRegistry) -> ASGIApp:
    """From the inside out. A browser's preflight carries no key, so CORS is outside that check."""
    # The key is checked before a body is taken in, and again after, as that can take any time.
    app = Guard(app, check := key_check(settings, accounts))
    app = Guard(WhileConnected(app, settings.max_body_mb, settings.max_file_mb), check)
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
        swagger_ui_oauth2_redirect_url=None,
        # FastAPI would hand failed requests, and so prompts, to any OpenTelemetry provider.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    install_error_handlers(api)
    for routes in _ROUTES:
        api.include_router(routes.router)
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
