"""Plain ASGI middleware for every request: the size of its body, and hang-ups."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.errors import APIError
from gateway.operations.visit import visit_of


class WhileConnected:
    """Reads the whole body, then cancels the handler if the client goes before it is done."""

    def __init__(self, app: ASGIApp, max_body_mb: int) -> None:
        self._app = app
        self._max_body_mb = max_body_mb

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await self._read_body(scope, receive)
        except APIError as error:
            await error.response()(scope, receive, send)
            return
        if body is None:
            return
        visit_of(scope).body_bytes = len(body)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await asyncio.Future[Message]()

        async def watch() -> None:
            # After the body, the only message left is the disconnect.
            await receive()
            deadline.reschedule(0)

        try:
            async with asyncio.timeout(None) as deadline:
                watching = asyncio.create_task(watch())
                await self._app(scope, replay, send)
        except TimeoutError:
            if not deadline.expired():
                raise
        finally:
            watching.cancel()

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes | None:
        self._check_size(int(Headers(scope=scope).get("content-length", 0)))
        body = bytearray()
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            self._check_size(len(body))
            if not message.get("more_body"):
                return bytes(body)
        return None

    def _check_size(self, size: int) -> None:
        if size > self._max_body_mb * 2**20:
            message = f"The body is over {self._max_body_mb} MB. Split it, or raise `max_body_mb`."
            raise APIError(message, status=413, code="request_too_large")
