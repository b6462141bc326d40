"""The gateway's failures, in no API's terms. Many clients show only the message: name the fix."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from backends.errors import BackendError, ConfigError, UnavailableError

log = logging.getLogger(__name__)

M = TypeVar("M", bound=BaseModel)
Kind = Literal[
    "invalid",
    "unauthenticated",
    "forbidden",
    "not_found",
    "conflict",
    "too_large",
    "limited",
    "failed",
    "unavailable",
]


class GatewayError(Exception):
    def __init__(
        self,
        message: str,
        *,
        kind: Kind = "invalid",
        code: str = "invalid_value",
        param: str | None = None,
        retry_seconds: int | None = None,
    ) -> None:
        super().__init__(message)
        self.message, self.kind, self.code, self.param = message, kind, code, param
        self.retry_seconds = retry_seconds


class LimitError(GatewayError):
    """A key has reached one of its limits. With no `retry_seconds`, waiting would not help."""

    def __init__(
        self, message: str, limit: Literal["requests", "tokens", "budget"], seconds: int | None
    ) -> None:
        code = "insufficient_quota" if limit == "budget" else "rate_limit_exceeded"
        super().__init__(message, kind="limited", code=code, retry_seconds=seconds)
        self.limit = limit


class ContextError(GatewayError):
    """A prompt does not fit. One that was too long to count has at least `tokens`."""

    def __init__(self, message: str, param: str, tokens: int, context: int) -> None:
        super().__init__(message, param=param, code="context_length_exceeded")
        self.tokens, self.context = tokens, context


class HTTPError(GatewayError):
    """A failure that arose in HTTP itself, here or at an upstream, and so has its own status."""

    def __init__(
        self, message: str, status: int, code: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message, kind="failed" if status >= 500 else "invalid", code=code)
        self.status, self.headers = status, dict(headers or {})


class StoreError(ConfigError):
    def __init__(self, path: object, cause: str) -> None:
        super().__init__(f"cannot use the store {path}: {cause}")
        # For clients, who need not know the path.
        self.cause = cause


def unavailable(message: str, code: str = "model_unavailable") -> GatewayError:
    return GatewayError(message, kind="unavailable", code=code, retry_seconds=1)


def quoted(text: str) -> str:
    """A user's text, short enough for a message and with nothing unprintable in it."""
    return repr(text if len(text) <= 100 else text[:100] + "…")


def as_gateway_error(error: Exception) -> GatewayError:
    if isinstance(error, GatewayError):
        return error
    if isinstance(error, StoreError):
        message = f"The server cannot use its store of keys and usage: {error.cause}."
        return unavailable(f"{message} Tell its admin, or try again later.", "store_unavailable")
    if isinstance(error, UnavailableError):
        return unavailable(str(error))
    if isinstance(error, BackendError) and error.fault == "request":
        return GatewayError(f"The request cannot be carried out: {error}.")
    if isinstance(error, BackendError):
        return GatewayError(f"The request failed: {error}.", kind="failed", code="backend_error")
    log.error("a request failed", exc_info=error)
    message = "An internal error; the server's log has it."
    return GatewayError(message, kind="failed", code="internal_error")


def field_path(location: Sequence[str | int]) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part[:60]}" for part in location)
    return "".join(parts).removeprefix(".").removesuffix(".[key]")


def from_validation(problem: Mapping[str, Any]) -> GatewayError:
    location, code = list(problem["loc"]), "invalid_value"
    if problem["type"] == "refusal":
        location.append(problem["ctx"]["param"])
        code = problem["ctx"]["code"]
    elif problem["type"] == "missing":
        code = "missing_required_parameter"
    if not location:
        return GatewayError("The request's body must be a JSON object.", code="invalid_json")
    param, reason = field_path(location), problem["msg"].removeprefix("Value error, ")
    return GatewayError(f"`{param}`: {reason}.", param=param, code=code)


def validated(wire_type: type[M], fields: Any, check: Callable[[], None] | None = None) -> M:
    """`check` is called for each object in it, and may raise to stop the work."""
    try:
        return wire_type.model_validate(fields, context=check)
    except ValidationError as error:
        raise from_validation(error.errors(include_input=False)[0]) from None


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Errors name a field as the core does. This gives them the name that an API has for it."""
    try:
        yield
    except GatewayError as error:
        for ours, theirs in names.items():
            error.message = error.message.replace(f"`{ours}", f"`{theirs}")
            error.param = error.param and error.param.replace(ours, theirs)
        raise
