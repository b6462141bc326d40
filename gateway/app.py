"""Puts the routes and the middleware together."""

from collections.abc import Callable, Coroutine
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from backends.errors import ConfigError
from gateway.access import Guard, browser_check, key_check
from gateway.accounts.directory import Directory
from gateway.accounts.limits import RATE_HEADERS
from gateway.batches.requests import Desk
from gateway.batches.runner import Runner
from gateway.connection import WhileConnected
from gateway.error_handlers import install_error_handlers
from gateway.generation import UNENFORCED_HEADER
from gateway.models.catalog import Catalog
from gateway.operations.metrics import Metrics
from gateway.operations.request_log import log_visit
from gateway.operations.visit import Observer, Visits
from gateway.routes import (
    adapters,
    admin_models,
    batches,
    chat,
    completions,
    console,
    decisions,
    embeddings,
    files,
    keys,
    models,
    operations,
    own_usage,
    rerank,
    responses,
    tgi,
    tokenizer,
    usage,
)
from gateway.routes.shortcut import Shortcut
from gateway.settings import ServerSettings
from gateway.stored.expiry import keep_sweeping
from schemas.chat import ChatChunk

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


def create_app(settings: ServerSettings, catalog: Catalog, directory: Directory) -> ASGIApp:
    return create_service(settings, catalog, directory).app


def create_service(settings: ServerSettings, catalog: Catalog, directory: Directory) -> Service:
    api = create_api()
    api.state.settings = settings
    api.state.catalog = catalog
    api.state.directory = directory
    api.state.metrics = metrics = Metrics(catalog)
    observers = [metrics.observe, log_visit, *_tracing(settings.otlp_endpoint)]
    routes = Shortcut(api, [each.router for each in _MODEL_ROUTES])
    api.state.batches = runner = Runner(Desk(routes, observers, directory, catalog))
    app = Visits(_guarded(routes, settings, directory), observers)
    return Service(app, runner, partial(keep_sweeping, directory))


def _guarded(app: ASGIApp, settings: ServerSettings, directory: Directory) -> ASGIApp:
    """From the inside out. A browser's preflight carries no key, so CORS is outside that check."""
    # The key is checked before a body is taken in, and again after, as that can take any time.
    app = Guard(app, check := key_check(settings, directory))
    app = Guard(WhileConnected(app, settings.max_body_mb, settings.max_file_mb), check)
    if settings.cors_origins:
        app = CORSMiddleware(
            app,
            allow_origins=settings.cors_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=_EXPOSED_HEADERS,
        )
    return Guard(app, browser_check(settings, directory))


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
        from gateway.operations.tracing import Tracing
    except ImportError as error:
        fix = 'make install EXTRAS=otel, or pip install ".[otel]"'
        raise ConfigError(f"`otlp_endpoint` needs the otel extra: {fix}") from error
    return [Tracing(endpoint).observe]
