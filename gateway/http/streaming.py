"""Sends a stream. It is worded as fast as the model writes, however slowly the client reads.

So a client that stalls holds no place, no budget and no model, and is in the ledger.
"""

import asyncio
import io
from collections.abc import AsyncIterator, Sequence

from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from gateway.errors import GatewayError, as_gateway_error
from gateway.http.api import context_of
from gateway.http.replies import Binary, Stream
from gateway.inference.context import RequestContext

# Of one stream that its client has yet to read.
MAX_UNSENT_CHARACTERS = 2**26
# The second keeps nginx from holding the stream back.
_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class StreamResponse(Response):
    """A Response, so that one of FastAPI's routes can return it too."""

    def __init__(self, stream: Stream, heartbeat_seconds: float) -> None:
        super().__init__()
        self._stream, self._heartbeat_seconds = stream, heartbeat_seconds
        self._unsent = io.StringIO()
        self._news = asyncio.Event()
        self._is_whole = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream, filling = self._stream, asyncio.create_task(self._fill(context_of(scope)))
        headers = {**stream.headers, **_HEADERS}
        try:
            response = StreamingResponse(self._drain(), 200, headers, stream.framing.media_type)
            await response.stream_response(send)
        finally:
            filling.cancel()

    async def _fill(self, context: RequestContext) -> None:
        try:
            async for messages in self._stream.steps:
                _check_backlog(self._unsent.tell())
                self._add(messages)
        except Exception as failure:
            self._add(self._stream.framing.failure(await _stop(context, failure)))
        self._unsent.write(self._stream.framing.ending)
        self._is_whole = True
        self._news.set()

    async def _drain(self) -> AsyncIterator[str]:
        loop, is_last = asyncio.get_running_loop(), False
        while not is_last:
            timer = loop.call_later(self._heartbeat_seconds, self._news.set)
            await self._news.wait()
            timer.cancel()
            if not (self._unsent.tell() or self._is_whole):
                self._add(self._stream.heartbeat())
            self._news.clear()
            text, self._unsent, is_last = self._unsent.getvalue(), io.StringIO(), self._is_whole
            yield text

    def _add(self, messages: Sequence[BaseModel]) -> None:
        if messages:
            self._unsent.writelines(map(self._stream.framing.frame, messages))
            self._news.set()


class BinaryResponse:
    """A file has no way to say that it failed, so then its connection breaks off."""

    def __init__(self, file: Binary) -> None:
        self._file = file
        # The parts, and then whether they were all of it.
        self._unsent = asyncio.Queue[bytes | bool]()
        self._backlog = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        filling = asyncio.create_task(self._fill(context_of(scope)))
        headers = Headers({"Content-Type": self._file.media_type, **_HEADERS}).raw
        try:
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            while isinstance(part := await self._unsent.get(), bytes):
                self._backlog -= len(part)
                await send({"type": "http.response.body", "body": part, "more_body": True})
            if part:
                await send({"type": "http.response.body"})
        finally:
            filling.cancel()

    async def _fill(self, context: RequestContext) -> None:
        try:
            async for part in self._file.parts:
                _check_backlog(self._backlog)
                self._backlog += len(part)
                self._unsent.put_nowait(part)
        except Exception as failure:
            await _stop(context, failure)
            self._unsent.put_nowait(False)
        else:
            self._unsent.put_nowait(True)


def _check_backlog(unsent: int) -> None:
    if unsent > MAX_UNSENT_CHARACTERS:
        raise GatewayError("The client reads the stream too slowly.", code="slow_client")


async def _stop(context: RequestContext, failure: Exception) -> GatewayError:
    error = as_gateway_error(failure)
    context.error = error.code
    if context.stop:
        await context.stop()
    return error
