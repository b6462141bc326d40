"""Plain ASGI middleware for every request: the size of its body, and hang-ups."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.errors import GatewayError, unavailable
from gateway.http.api import api_of, context_of
from gateway.http.encodings import decompress
from gateway.http.errors import error_response
from gateway.inference.context import RequestContext
from gateway.inference.service import InferenceService

# All bodies together may take this much memory, or four times the largest if that is more.
BODIES_BYTES = 2**28
# These are let in even then, so that large ones cannot shut ordinary requests out.
ORDINARY_BODY_BYTES = 2**16


class WhileConnected:
    """Reads the whole body, then cancels the handler if the client goes before it is done."""

    def __init__(self, app: ASGIApp, service: InferenceService) -> None:
        self._app, self._service = app, service
        self._max_body_mb = service.settings.max_body_mb
        self._room = max(BODIES_BYTES, 4 * self._max_body_mb * 2**20)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "POST" and scope["path"] in api_of(scope).form_paths:
            await self._app(scope, receive, send)
            return
        try:
            try:
                body = await self._read_body(scope, receive)
            except GatewayError as error:
                await error_response(scope, error)(scope, receive, send)
                return
            if body is not None:
                await self._handle(scope, body, receive, send)
        finally:
            self._room += context_of(scope).body_bytes

    async def _handle(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await asyncio.Future[Message]()

        async with until_hang_up(receive):
            await self._app(scope, replay, send)

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes | None:
        headers, body, context = Headers(scope=scope), bytearray(), context_of(scope)
        self._check_size(int(headers.get("content-length", 0)))
        while (message := await receive())["type"] == "http.request":
            body += (part := message.get("body", b""))
            self._take_room(context, len(part))
            if not message.get("more_body"):
                return await self._decoded(bytes(body), encoding_of(headers), context)
        return None

    async def _decoded(self, body: bytes, encoding: str, context: RequestContext) -> bytes:
        # Only a public path gets this far without an account, and none reads a body.
        if not (body and encoding and context.account):
            return body
        work = partial(decompress, body, encoding, self._max_body_mb * 2**20)
        data = await self._service.attempt(context).prepare(work, is_simple=False)
        self._take_room(context, len(data) - len(body))
        return data

    def _take_room(self, context: RequestContext, size: int) -> None:
        context.body_bytes += size
        self._room -= size
        self._check_size(context.body_bytes)
        if self._room < 0 and context.body_bytes > ORDINARY_BODY_BYTES:
            full = "The server holds as many large requests as it can. Try again shortly."
            raise unavailable(full, "server_busy")

    def _check_size(self, size: int) -> None:
        if size > self._max_body_mb * 2**20:
            raise too_large(self._max_body_mb, "max_body_mb")


@asynccontextmanager
async def until_hang_up(receive: Receive) -> AsyncIterator[None]:
    """Cancels its block if the client goes. The body must have been read."""

    async def watch() -> None:
        # After the body, the only message left is the disconnect.
        await receive()
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watching = asyncio.create_task(watch())
            yield
    except TimeoutError:
        if not deadline.expired():
            raise
    finally:
        watching.cancel()


def encoding_of(headers: Headers) -> str:
    """Some clients put their character set here."""
    name = headers.get("content-encoding", "").strip().lower()
    return "" if name in ("identity", "none", "utf-8", "utf8") else name


def too_large(megabytes: int, setting: str) -> GatewayError:
    message = f"The body is over {megabytes} MB. Split it, or raise `{setting}`."
    return GatewayError(message, kind="too_large", code="request_too_large")
