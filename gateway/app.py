"""Puts the routes and the middleware together."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from gateway.access import Guard, browser_check, key_check
from gateway.catalog import Catalog
from gateway.connection import RequestIds, WhileConnected
from gateway.errors import install_error_handlers
from gateway.generation import UNENFORCED_HEADER
from gateway.routes import chat, completions, embeddings, models, tokenizer
from gateway.settings import ServerSettings
from schemas.chat import ChatChunk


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


def create_app(settings: ServerSettings, catalog: Catalog) -> ASGIApp:
    api = _API(
        title="Hearthgate",
        version=version("hearthgate"),
        swagger_ui_oauth2_redirect_url=None,
        # FastAPI would hand failed requests, and so prompts, to any OpenTelemetry provider.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    api.state.settings = settings
    api.state.catalog = catalog
    install_error_handlers(api)
    for routes in (chat, completions, embeddings, models, tokenizer):
        api.include_router(routes.router)

    # From the inside out. A browser's preflight carries no key, so CORS is outside that check.
    app: ASGIApp = WhileConnected(api, settings.max_body_mb)
    if settings.api_key:
        app = Guard(app, key_check(settings.api_key.get_secret_value()))
    if settings.cors_origins:
        app = CORSMiddleware(
            app,
            allow_origins=settings.cors_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after", UNENFORCED_HEADER],
        )
    if not settings.api_key:
        app = Guard(app, browser_check(settings))
    return RequestIds(app)
