"""An error's status and headers. Its body is worded by the API that the request was for."""

from starlette.responses import Response
from starlette.types import Scope

from gateway.errors import GatewayError, HTTPError, Kind, LimitError
from gateway.http.api import api_of, context_of

_STATUSES: dict[Kind, int] = {
    "invalid": 400,
    "unauthenticated": 401,
    "forbidden": 403,
    "not_found": 404,
    "conflict": 409,
    "too_large": 413,
    "limited": 429,
    "failed": 500,
    "unavailable": 503,
}


def status_of(error: GatewayError) -> int:
    return error.status if isinstance(error, HTTPError) else _STATUSES[error.kind]


def error_response(scope: Scope, error: GatewayError) -> Response:
    context_of(scope).error = error.code
    status, body = api_of(scope).word_error(error, status_of(error))
    return Response(body.model_dump_json(), status, _headers(error), "application/json")


def _headers(error: GatewayError) -> dict[str, str]:
    if isinstance(error, HTTPError):
        return error.headers
    headers = {"WWW-Authenticate": "Bearer"} if error.kind == "unauthenticated" else {}
    if error.retry_seconds is not None:
        headers["Retry-After"] = str(error.retry_seconds)
    # SDKs would otherwise retry any 429 within seconds.
    if isinstance(error, LimitError) and (error.limit == "budget" or error.retry_seconds is None):
        headers["x-should-retry"] = "false"
    return headers
