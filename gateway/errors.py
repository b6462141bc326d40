"""Every failure as OpenAI's error object. The SDK shows only `message`, so it names the fix."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from backends.errors import BackendError, UnavailableError
from gateway.store.database import StoreError
from schemas.common import ErrorDetail, ErrorReply
from schemas.tgi import TGI_PATHS, TGIError

_TYPES = {401: "authentication_error", 403: "permission_error"}


class _ErrorResponse(Response):
    error: "APIError"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["state"]["visit"].error = self.error.reply.error.code
        if scope["method"] == "POST" and scope["path"] in TGI_PATHS:
            status, body = self.error.for_tgi()
            theirs = Response(body.model_dump_json(), status, self.error.headers, self.media_type)
            await theirs(scope, receive, send)
        else:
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
        response.error = self
        return response

    def for_tgi(self) -> tuple[int, TGIError]:
        """The status and body that Text Generation Inference's clients know."""
        detail = self.reply.error
        kinds = {400: "validation", 429: "overloaded", 503: "overloaded", 500: "generation"}
        body = TGIError(error=detail.message, error_type=kinds.get(self.status, detail.type))
        return 422 if self.status == 400 else self.status, body


def unavailable(message: str, code: str = "model_unavailable") -> APIError:
    return APIError(message, status=503, code=code, headers={"Retry-After": "1"})


def store_unavailable(error: StoreError) -> APIError:
    message = f"The server cannot use its store of keys and usage: {error.cause}."
    return unavailable(f"{message} Tell its admin, or try again later.", "store_unavailable")


def quoted(text: str) -> str:
    """A user's text, short enough for a message and with nothing unprintable in it."""
    return repr(text if len(text) <= 100 else text[:100] + "…")


def as_api_error(error: Exception) -> APIError:
    if isinstance(error, APIError):
        return error
    if isinstance(error, StoreError):
        return store_unavailable(error)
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


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """For an API that is translated into another: errors name the fields that the caller sent."""
    try:
        try:
            yield
        except ValidationError as error:
            raise from_validation(error.errors(include_input=False)[0]) from None
    except APIError as error:
        detail = error.reply.error
        for ours, theirs in names.items():
            detail.message = detail.message.replace(f"`{ours}", f"`{theirs}")
            detail.param = detail.param and detail.param.replace(ours, theirs)
        raise
