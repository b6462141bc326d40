"""Anthropic's Messages API."""

from starlette.datastructures import Headers

from gateway.apis.anthropic import models, routes
from gateway.apis.anthropic.errors import word_error
from gateway.http.api import API, bearer_key


def _read_key(headers: Headers) -> str:
    return headers.get("x-api-key", "").strip() or bearer_key(headers)


api = API(
    [routes.router, models.router],
    word_error,
    read_key=_read_key,
    key_header="x-api-key: KEY",
    own_header="anthropic-version",
    id_header="request-id",
)
