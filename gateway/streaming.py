"""Sends a reply's chunks as server-sent events."""

import asyncio
import logging
from collections.abc import AsyncIterator

from pydantic import BaseModel

from backends.errors import BackendError
from gateway.call import Call
from gateway.errors import APIError, as_api_error

log = logging.getLogger(__name__)

_DONE = "data: [DONE]\n\n"


def server_sent(steps: AsyncIterator[list[BaseModel]], call: Call) -> AsyncIterator[str]:
    """The reply is worded as fast as the model writes it, however slowly the client reads.

    So a client that stalls holds no place, no budget and no model, and is in the ledger.
    """
    unsent: asyncio.Queue[str] = asyncio.Queue()
    call.reader = asyncio.create_task(_word(steps, unsent, call))
    return _send(unsent)


async def _word(
    steps: AsyncIterator[list[BaseModel]], unsent: asyncio.Queue[str], call: Call
) -> None:
    try:
        async for chunks in steps:
            unsent.put_nowait("".join(map(_event, chunks)))
    except Exception as error:
        # The SDK takes a stream that merely ends for a success.
        if not isinstance(error, APIError | BackendError):
            log.exception("a stream failed")
        reply = as_api_error(error).reply
        call.visit.error = reply.error.code
        unsent.put_nowait(_event(reply))
    unsent.put_nowait(_DONE)


async def _send(unsent: asyncio.Queue[str]) -> AsyncIterator[str]:
    while True:
        texts = [await unsent.get()]
        texts += (unsent.get_nowait() for _ in range(unsent.qsize()))
        yield "".join(texts)
        if texts[-1] is _DONE:
            return


def _event(data: BaseModel) -> str:
    text = data.model_dump_json()
    if not text.isascii():
        # Some clients split lines as str.splitlines does, which is at these too.
        for separator in "\x85\u2028\u2029":
            text = text.replace(separator, f"\\u{ord(separator):04x}")
    return f"data: {text}\n\n"
