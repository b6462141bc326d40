"""Who may call: plain ASGI middleware that refuses by default."""

import ipaddress
from collections.abc import Callable
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.accounts.registry import AccountRegistry
from gateway.errors import GatewayError, quoted
from gateway.http.api import api_of, context_of
from gateway.http.errors import error_response
from gateway.settings import ServerSettings

# Raises GatewayError to refuse.
Check = Callable[[Scope], None]


class Guard:
    def __init__(self, app: ASGIApp, check: Check) -> None:
        self._app = app
        self._check = check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        try:
            self._check(scope)
        except GatewayError as refusal:
            app = error_response(scope, refusal)
        await app(scope, receive, send)


def key_check(settings: ServerSettings, accounts: AccountRegistry) -> Check:
    also_public = "/metrics" if settings.public_metrics else None

    def check(scope: Scope) -> None:
        if _is_public(scope, also_public):
            return
        api, context, headers = api_of(scope), context_of(scope), Headers(scope=scope)
        context.account = accounts.identify(api.read_key(headers), api.key_header)
        context.account.check_active()
        # Under `no_auth`, a stranger must not be able to make the first key.
        is_owner = accounts.is_open and _is_from_this_machine(scope, headers, settings)
        context.is_admin = context.account.key.admin or is_owner

    return check


def check_admin(scope: Scope) -> None:
    context = context_of(scope)
    # Only a public path gets this far without an account.
    if context.account is not None and not context.is_admin:
        message = "This route needs an admin key. `hearthgate keys create NAME --admin` makes one."
        raise GatewayError(message, kind="forbidden", code="admin_key_required")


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
            raise GatewayError(message, kind="forbidden", code="host_not_allowed")
        allowed = ("", f"http://{host}", f"https://{host}", *settings.cors_origins)
        if origin not in allowed and "*" not in allowed:
            message = f"The Origin {quoted(origin)} is refused. Add it to `cors_origins`."
            raise GatewayError(message, kind="forbidden", code="origin_not_allowed")
        # A browser sends no Origin with an image or a link. The public pages may be linked to.
        is_foreign = headers.get("sec-fetch-site", "").lower() in ("cross-site", "same-site")
        if is_foreign and not origin and not _is_public(scope):
            message = "A page of another site made this request, and this server has no key."
            raise GatewayError(message, kind="forbidden", code="origin_not_allowed")

    return check


def _is_public(scope: Scope, also: str | None = None) -> bool:
    path = scope["path"]
    return scope["method"] in ("GET", "HEAD") and (
        path in api_of(scope).public_paths or path == also
    )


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
