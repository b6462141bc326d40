"""An upstream's errors, as ours."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from gateway.errors import HTTPError


class UpstreamError(HTTPError):
    """Unlike our own 429, an upstream's is a reason to try a fallback."""

    # The upstream's own word for it.
    type: str | None = None


def broken(name: str, what: str, status: int = 502) -> UpstreamError:
    code = "upstream_timeout" if status == 504 else "upstream_error"
    return UpstreamError(f"The server behind {name!r} {what}.", status, code)


def from_reply(name: str, status: int, headers: Mapping[str, str], text: str) -> UpstreamError:
    if status in (401, 403):
        # Passed on, it would tell the caller that the caller's key is wrong.
        return broken(name, f"refuses this gateway's key ({status}). Tell its admin")
    if not 400 <= status < 600:
        return broken(name, f"answered with status {status}")
    body: Any = None
    with suppress(ValueError):
        body = from_json(text)
    kept = {each: headers[each] for each in ("Retry-After", "x-should-retry") if each in headers}
    kept = {each: value for each, value in kept.items() if value.isascii() and value.isprintable()}
    return from_body(name, body if isinstance(body, dict) else {}, status, kept)


def from_body(
    name: str, body: dict[str, Any], status: int = 502, headers: Mapping[str, str] | None = None
) -> UpstreamError:
    """Servers put it under `error`, under `detail`, or at the top, as an object or as text."""
    found = body.get("error") or body.get("detail") or body
    detail = found if isinstance(found, dict) else {"message": str(found)}
    texts = {key: value[:2000] for key, value in detail.items() if isinstance(value, str)}
    message = texts.get("message") or f"The server behind {name!r} failed with status {status}."
    error = UpstreamError(message, status, texts.get("code", "upstream_error"), headers)
    error.param, error.type = texts.get("param"), texts.get("type")
    return error
