"""Who may call: plain ASGI middleware that refuses by default."""

import ipaddress
from collections.abc import Callable
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.accounts.registry import AccountRegistry
from gateway.apis import console
from gateway.errors import APIError, quoted
from gateway.inference.context import visit_of
from gateway.settings import ServerSettings

PUBLIC_PATHS = frozenset({"/health", *console.FILES})

# Raises APIError to refuse.
Check = Callable[[Scope], None]


class Guard:
    def __init__(self, app: ASGIApp, check: Check) -> None:
        self._app = app
        self._check = check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        try:
            self._check(scope)
        except APIError as refusal:
            app = refusal.response()
        await app(scope, receive, send)


def key_check(settings: ServerSettings, accounts: AccountRegistry) -> Check:
    public = PUBLIC_PATHS | ({"/metrics"} if settings.public_metrics else set())

    def check(scope: Scope) -> None:
        if scope["path"] in public and scope["method"] in ("GET", "HEAD"):
            return
        visit, headers = visit_of(scope), Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        visit.account = accounts.identify(token.strip() if scheme.lower() == "bearer" else "")
        visit.account.check_active()
        # Under `no_auth`, a stranger must not be able to make the first key.
        is_owner = accounts.is_open and _is_from_this_machine(scope, headers, settings)
        visit.is_admin = visit.account.key.admin or is_owner

    return check


def check_admin(scope: Scope) -> None:
    visit = visit_of(scope)
    # Only a public path gets this far without an account.
    if visit.account is not None and not visit.is_admin:
        message = "This route needs an admin key. `hearthgate keys create NAME --admin` makes one."
        raise APIError(message, status=403, code="admin_key_required")


def browser_check(settings: ServerSettings, accounts: AccountRegistry) -> Check:
    """Without a key, any web page could call: from its own origin, or by rebinding its name."""

    def check(scope: Scope) -> None:
        if not accounts.is_open:
            return
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin", "").lower()
        if not settings.no_auth and not _names_this_machine(host, settings.host):
            message = (
                f"The Host {quoted(host)} is refused: without an API key, this server answers only "
                "to localhost. Create a key, or start it with --api-key or --no-auth."
            )
            raise APIError(message, status=403, code="host_not_allowed")
        allowed = ("", f"http://{host}", f"https://{host}", *settings.cors_origins)
        if origin not in allowed and "*" not in allowed:
            message = f"The Origin {quoted(origin)} is refused. Add it to `cors_origins`."
            raise APIError(message, status=403, code="origin_not_allowed")

    return check


def _is_from_this_machine(scope: Scope, headers: Headers, settings: ServerSettings) -> bool:
    """And not passed on by a proxy, or sent by another origin's page."""
    host = headers.get("host", "localhost").lower()
    return (
        is_loopback((scope.get("client") or [""])[0])
        and not ("x-forwarded-for" in headers or "forwarded" in headers)
        and _names_this_machine(host, settings.host)
        and headers.get("origin", "").lower() in ("", f"http://{host}")
    )


@lru_cache(maxsize=16)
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
