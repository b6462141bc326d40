"""Ollama's API."""

from gateway.apis.ollama import changes, embeddings, models, routes
from gateway.apis.ollama.framing import word_error
from gateway.http.api import API

api = API(
    [routes.router, embeddings.router, models.router, changes.router],
    word_error,
    public_paths=frozenset({"/api/version"}),
    own_prefixes=("/api/",),
)
