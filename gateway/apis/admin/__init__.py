"""The routes for whoever runs the server. They take a key and word an error as OpenAI's do."""

from gateway.apis.admin import adapters, changes, disk, keys, models, operations
from gateway.apis.openai.errors import word_error
from gateway.http.api import API

api = API(
    [each.router for each in (keys, models, changes, disk, adapters, operations)],
    word_error,
    public_paths=frozenset({"/health"}),
)
