"""Every failure as OpenAI's error object. The SDK shows only `message`, so it names the fix."""

from collections.abc import Mapping, Sequence
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from backends.errors import BackendError, UnavailableError
from schemas.common import ErrorDetail, ErrorReply

_TYPES = {401: "authentication_error", 403: "permission_error"}


class _ErrorResponse(Response):
    code: str | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["state"]["visit"].error = self.code
        await super().__call__(scope, receive, send)


class APIError(Exception):
    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        param: str | None = None,
        code: str = "invalid_value",
        headers: Mapping[str, str] | None = None,
        kind: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers
        usual = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        self.reply = ErrorReply(
            error=ErrorDetail(message=message, type=kind or usual, param=param, code=code)
        )

    def response(self) -> Response:
        body = self.reply.model_dump_json()
        response = _ErrorResponse(body, self.status, self.headers, "application/json")
        response.code = self.reply.error.code
        return response


def unavailable(message: str, code: str = "model_unavailable") -> APIError:
    return APIError(message, status=503, code=code, headers={"Retry-After": "1"})


def quoted(text: str) -> str:
    """A user's text, short enough for a message and with nothing unprintable in it."""
    return repr(text if len(text) <= 100 else text[:100] + "…")


def as_api_error(error: Exception) -> APIError:
    if isinstance(error, APIError):
        return error
    if isinstance(error, UnavailableError):
        return unavailable(str(error))
    if isinstance(error, BackendError):
        return APIError(f"The request failed: {error}.", status=500, code="backend_error")
    return APIError(
        "An internal error; the server's log has it.", status=500, code="internal_error"
    )


def field_path(location: Sequence[str | int]) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part[:60]}" for part in location)
    return "".join(parts).removeprefix(".").removesuffix(".[key]")


def from_validation(problem: Mapping[str, Any]) -> APIError:
    location, code = list(problem["loc"]), "invalid_value"
    if problem["type"] == "refusal":
        location.append(problem["ctx"]["param"])
        code = problem["ctx"]["code"]
    elif problem["type"] == "missing":
        code = "missing_required_parameter"
    if not location:
        return APIError("The request's body must be a JSON object.", code="invalid_json")
    param, reason = field_path(location), problem["msg"].removeprefix("Value error, ")
    return APIError(f"`{param}`: {reason}.", param=param, code=code)
