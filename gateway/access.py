"""Who may call: plain ASGI middleware that refuses by default."""

import hashlib
import hmac
import ipaddress
from collections.abc import Callable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.errors import APIError, quoted
from gateway.settings import ServerSettings

PUBLIC_PATHS = frozenset({"/health"})

Check = Callable[[str, Headers], APIError | None]


class Guard:
    def __init__(self, app: ASGIApp, check: Check) -> None:
        self._app = app
        self._check = check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._check(scope["path"], Headers(scope=scope))
        await (refusal.response() if refusal else self._app)(scope, receive, send)


def key_check(key: str) -> Check:
    # Digests are compared so that the time does not depend even on the key's length.
    expected = hashlib.sha256(key.encode()).digest()

    def check(path: str, headers: Headers) -> APIError | None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        token = token.strip() if scheme.lower() == "bearer" else ""
        matches = hmac.compare_digest(hashlib.sha256(token.encode()).digest(), expected)
        if matches or path in PUBLIC_PATHS:
            return None
        problem = "The API key is wrong" if token else "No API key was sent"
        return APIError(
            f"{problem}. Send the server's key as `Authorization: Bearer KEY`.",
            status=401,
            code="invalid_api_key",
            headers={"WWW-Authenticate": "Bearer"},
        )

    return check


def browser_check(settings: ServerSettings) -> Check:
    """Without a key, any web page could call: from its own origin, or by rebinding its name."""

    def check(_: str, headers: Headers) -> APIError | None:
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin", "").lower()
        if not settings.no_auth and not _names_this_machine(host, settings.host):
            message = (
                f"The Host {quoted(host)} is refused: without an API key, this server answers only "
                "to localhost. Start it with --api-key or --no-auth."
            )
            return APIError(message, status=403, code="host_not_allowed")
        allowed = ("", f"http://{host}", f"https://{host}", *settings.cors_origins)
        if origin not in allowed and "*" not in allowed:
            message = f"The Origin {quoted(origin)} is refused. Add it to `cors_origins`."
            return APIError(message, status=403, code="origin_not_allowed")
        return None

    return check


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def _names_this_machine(host: str, own_name: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    return name.rstrip(".") in ("localhost", own_name.lower()) or is_loopback(name)
