"""The outermost middleware: it gives a request its context, and ends that however it went."""

from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.http.api import APIFinder
from gateway.inference.context import Observer, RequestContext


class Tracking:
    def __init__(self, app: ASGIApp, apis: APIFinder, observers: Sequence[Observer]) -> None:
        self._app, self._apis, self._observers = app, apis, observers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, path, client = scope["method"], scope["path"], scope.get("client")
        context = RequestContext(method, path, client and client[0], scope["headers"])
        api = self._apis.find(method, path, Headers(scope=scope))
        scope["state"] = {"context": context, "api": api}

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                context.status = message["status"]
                limits = context.account.headers() if context.account else []
                names = filter(None, ("x-request-id", api.id_header))
                ids = [(name.encode(), context.id.encode()) for name in names]
                message["headers"] = [*message["headers"], *ids, *limits]
            await send(message)

        try:
            await self._app(scope, receive, send_with_headers)
        finally:
            context.route = getattr(scope.get("route"), "path", context.route)
            await context.end(self._observers)
