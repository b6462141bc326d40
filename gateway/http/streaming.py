"""Sends a reply's chunks as server-sent events."""

import asyncio
import io
import logging
from collections.abc import AsyncIterator

from pydantic import BaseModel
from starlette.responses import StreamingResponse

from backends.errors import BackendError
from gateway.errors import APIError, as_api_error
from gateway.inference.attempt import Call

log = logging.getLogger(__name__)

# Of one stream that its client has yet to read.
MAX_UNSENT_CHARACTERS = 2**26

Steps = AsyncIterator[list[BaseModel]]


class Framing:
    """How an API wraps its events. This is the way of OpenAI's chat."""

    ending = "data: [DONE]\n\n"

    def event(self, data: BaseModel) -> str:
        text = data.model_dump_json(by_alias=True)
        if not text.isascii():
            # Some clients split lines as str.splitlines does, which is at these too.
            for separator in "\x85\u2028\u2029":
                text = text.replace(separator, f"\\u{ord(separator):04x}")
        return f"data: {text}\n\n"

    def failure(self, error: APIError) -> list[BaseModel]:
        return [error.reply]


def event_stream(
    steps: Steps, call: Call, headers: dict[str, str], framing: Framing | None = None
) -> StreamingResponse:
    # The second header keeps nginx from holding the stream back.
    headers = headers | {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(server_sent(steps, call, framing), 200, headers, "text/event-stream")


def server_sent(steps: Steps, call: Call, framing: Framing | None = None) -> AsyncIterator[str]:
    """The reply is worded as fast as the model writes it, however slowly the client reads.

    So a client that stalls holds no place, no budget and no model, and is in the ledger.
    """
    outbox = _Outbox(framing or Framing())
    call.reader = asyncio.create_task(outbox.fill(steps, call))
    return outbox.drain()


class _Outbox:
    def __init__(self, framing: Framing) -> None:
        self._framing = framing
        self._unsent = io.StringIO()
        self._news = asyncio.Event()
        self._is_whole = False

    async def fill(self, steps: Steps, call: Call) -> None:
        try:
            async for events in steps:
                if self._unsent.tell() > MAX_UNSENT_CHARACTERS:
                    call.stop()
                    raise APIError("The client reads the stream too slowly.", code="slow_client")
                self._add(events)
        except Exception as error:
            # The SDK takes a stream that merely ends for a success.
            if not isinstance(error, APIError | BackendError):
                log.exception("a stream failed")
            refusal = as_api_error(error)
            call.visit.error = refusal.reply.error.code
            self._add(self._framing.failure(refusal))
        self._unsent.write(self._framing.ending)
        self._is_whole = True
        self._news.set()

    async def drain(self) -> AsyncIterator[str]:
        is_last = False
        while not is_last:
            await self._news.wait()
            self._news.clear()
            text, self._unsent, is_last = self._unsent.getvalue(), io.StringIO(), self._is_whole
            yield text

    def _add(self, events: list[BaseModel]) -> None:
        self._unsent.writelines(map(self._framing.event, events))
        self._news.set()
