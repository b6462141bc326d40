"""Plain ASGI middleware for every request: the size of its body, and hang-ups."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.errors import APIError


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
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body})
        handler = asyncio.ensure_future(self._app(scope, replay.get, send))
        # After the body, the only message left is the disconnect.
        hang_up = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([handler, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            handler.cancel()
        await asyncio.wait([handler])
        if not handler.cancelled():
            handler.result()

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
