"""Makes FastAPI answer with our errors."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from backends.errors import BackendError
from gateway.errors import APIError, as_api_error, from_validation, quoted
from gateway.store.database import StoreError


def _from_routing(request: Request, error: HTTPException) -> APIError:
    route = quoted(f"{request.method} {request.scope['path']}")
    if error.status_code == 404:
        hint = "The base URL should end in /v1, and /docs lists the routes"
        return APIError(f"There is no route {route}. {hint}.", status=404, code="unknown_url")
    allowed = (error.headers or {}).get("Allow")
    message = f"{route}: {error.detail}." + (f" Use {allowed}." if allowed else "")
    return APIError(message, status=error.status_code, code="bad_request", headers=error.headers)


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _from_routing(request, error).response()
    if isinstance(error, RequestValidationError):
        # FastAPI's locations start with where the value came from: the body or the query.
        problem = error.errors()[0]
        return from_validation({**problem, "loc": problem["loc"][1:]}).response()
    return as_api_error(error).response()


def install_error_handlers(app: FastAPI) -> None:
    for kind in (
        APIError,
        BackendError,
        StoreError,
        RequestValidationError,
        HTTPException,
        Exception,
    ):
        app.add_exception_handler(kind, _handle)
