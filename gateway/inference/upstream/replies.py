"""Tells an upstream's reply from whatever else it may send with a status of 200."""

import time
from collections import deque
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from backends.base import Task
from gateway.inference.upstream.estimates import text_of
from gateway.models.upstream_errors import UpstreamError, broken

if TYPE_CHECKING:
    from aiohttp import ClientResponse

    from gateway.models.upstream import Upstream

Json = dict[str, Any]

# That are kept of those before the first choice, such as Azure's verdict on the prompt.
_OPENING_CHUNKS = 8
# For what follows the last `finish_reason`, which should be only the usage.
_ENDING_SECONDS, _ENDING_BYTES = 10, 2**18


def choices_of(body: Json) -> list[Json]:
    given = body.get("choices")
    return [each for each in given if isinstance(each, dict)] if isinstance(given, list) else []


def check_whole(name: str, task: Task, body: Json) -> None:
    if task == "generate":
        is_reply = _has_choice(body)
    elif task == "embed":
        is_reply = isinstance(body.get("data"), list) and bool(body["data"])
    else:
        is_reply = any(isinstance(body.get(each), list) for each in ("results", "data"))
    if not is_reply:
        raise broken(name, "answered with something that is not a reply")


def _has_choice(body: Json) -> bool:
    parts = ("message", "delta", "text", "finish_reason")
    return any(choice.get(part) is not None for choice in choices_of(body) for part in parts)


class Chunks:
    """A stream in which each choice has to come within `upstream_timeout` of the one before."""

    def __init__(self, upstream: "Upstream", response: "ClientResponse") -> None:
        self._upstream, self._events = upstream, upstream.events(response)
        self._deadline = time.monotonic() + upstream.patience
        self._opening = deque[Json](maxlen=_OPENING_CHUNKS)
        # The bytes that may yet come, once the reply is whole.
        self._room: int | None = None
        self._wrote_on = False

    async def open(self) -> None:
        """Returns once the reply has begun."""
        while (chunk := await self._read()) is not None:
            self._opening.append(chunk)
            if _has_choice(chunk):
                return
        raise broken(self._upstream.name, "sent no stream")

    def expect_end(self) -> None:
        if self._room is None:
            self._room = _ENDING_BYTES
            self._deadline = min(self._deadline, time.monotonic() + _ENDING_SECONDS)

    async def next(self) -> Json | None:
        if self._opening:
            return self._opening.popleft()
        if self._room is None:
            return await self._read()
        try:
            if (chunk := await self._read()) is None:
                return None
            self._room -= len(to_json(chunk))
            self._wrote_on |= any(map(text_of, choices_of(chunk)))
            if self._room >= 0:
                return chunk
        except UpstreamError as error:
            if error.code != "upstream_timeout":
                raise
        # The rest is not read. That loses nothing, unless the model is still writing.
        if self._wrote_on:
            raise broken(self._upstream.name, "went on writing after its `finish_reason`")
        return None

    async def _read(self) -> Json | None:
        async with self._upstream.within(self._deadline - time.monotonic()):
            async for chunk in self._events:
                if self._room is None and _has_choice(chunk):
                    self._deadline = time.monotonic() + self._upstream.patience
                # Anything else is a ping.
                if "choices" in chunk or chunk.get("usage"):
                    return chunk
        return None
