"""Passes a recording or a text to speak on to an upstream, and accounts for it."""

import io
import math
import re
import wave
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from backends.base import Task, Usage
from gateway.errors import GatewayError, validated
from gateway.inference.attempt import Attempt
from gateway.inference.audio import reserve
from gateway.inference.upstream.replies import Json
from gateway.models.upstream_errors import broken
from schemas.openai.audio import RelayedRecording, RelayedSpeech
from schemas.uploads import UploadedFile

if TYPE_CHECKING:
    from aiohttp import ClientResponse

_PATHS = {
    "transcribe": "/audio/transcriptions",
    "translate": "/audio/translations",
    "speak": "/audio/speech",
}
# 128 kbit/s, which is usual for MP3 and for what browsers record.
_BYTES_PER_SECOND = 16_000
# More would not fit the ledger's sums, and cannot be true.
_MOST_SECONDS = 10**7
_CUE_END = re.compile(r"--> (?:(\d{1,3}):)?(\d\d):(\d\d[.,]\d+)")


class AudioRelay:
    """`open` it, and then read its reply in one of the ways that follow."""

    def __init__(self, attempt: Attempt, task: Task, fields: Json) -> None:
        self.asked: RelayedSpeech | RelayedRecording
        if task == "speak":
            self.asked = validated(RelayedSpeech, fields)
            self._usage, self._is_guess = Usage(characters=len(self.asked.input)), False
        else:
            self.asked = validated(RelayedRecording, fields)
            self._usage, self._is_guess = Usage(audio_seconds=_guess(self.asked.file)), True
        self._attempt, self._task, self._fields = attempt, task, fields
        self._target = attempt.find(self.asked.model)
        assert self._target.model.upstream is not None
        self._upstream = self._target.model.upstream
        self._response: ClientResponse | None = None

    async def open(self) -> str:
        """Returns the reply's media type. Up to here, a failure is not billed."""
        attempt, asked, path = self._attempt, self.asked, _PATHS[self._task]
        await attempt.admit(asked.model, self._target, asked.end_user, self._count)
        await reserve(attempt, self._usage.audio_seconds, self._usage.characters)
        attempt.begin(self._task)
        with self._unbilled_if_it_fails():
            if isinstance(asked, RelayedSpeech):
                self._response = await self._upstream.post(path, self._fields)
            else:
                with Path(asked.file.path).open("rb") as file:
                    self._response = await self._upstream.post_form(path, self._fields, file)
        return self._response.content_type

    async def json(self) -> Json:
        assert self._response is not None
        with self._unbilled_if_it_fails():
            body = await self._upstream.whole(self._response)
            if not isinstance(body.get("text"), str):
                raise broken(
                    self._upstream.name, "answered with something that is not a transcript"
                )
        self._note(body)
        await self._settle()
        return body

    async def text(self) -> str:
        assert self._response is not None
        with self._unbilled_if_it_fails():
            text = await self._upstream.text(self._response)
        if cues := _CUE_END.findall(text[-4096:]):
            hours, minutes, seconds = (float(each.replace(",", ".") or 0) for each in cues[-1])
            self._usage.audio_seconds = math.ceil(3600 * hours + 60 * minutes + seconds)
        await self._settle()
        return text

    async def events(self) -> AsyncIterator[Json]:
        """The event that says that it is done waits for the ledger."""
        assert self._response is not None
        events, is_whole = self._upstream.events(self._response), False
        while (event := await self._next(events)) is not None:
            self._note(event)
            if str(event.get("type")).endswith(".done"):
                await self._settle()
                yield event
                return
            # vLLM streams a transcript as it does a chat, and has no such event.
            is_whole = "type" not in event
            yield event
        if not is_whole:
            raise broken(self._upstream.name, "ended its stream before the reply was whole")
        await self._settle()

    async def sound(self) -> AsyncIterator[bytes]:
        assert self._response is not None
        packets = aiter(self._response.content.iter_any())
        while packet := await self._next(packets):
            yield packet
        await self._settle()

    @contextmanager
    def _unbilled_if_it_fails(self) -> Iterator[None]:
        try:
            yield
        except GatewayError:
            self._attempt.waive()
            raise

    async def _next(self, items: AsyncIterator[Any]) -> Any:
        async with self._upstream.within(self._upstream.patience):
            return await anext(items, None)

    def _note(self, body: Json) -> None:
        match body:
            case {"usage": {"seconds": int(seconds) | float(seconds)}} | {
                "duration": int(seconds) | float(seconds)
            } if self._task != "speak" and 0 <= seconds < _MOST_SECONDS:
                self._usage.audio_seconds, self._is_guess = math.ceil(seconds), False

    async def _settle(self) -> None:
        await self._count()
        await self._attempt.settle()

    async def _count(self) -> None:
        if self._response is not None:
            # One that is not read to its end is closed, which is what stops the upstream.
            self._response.release()
        if work := self._attempt.context.work:
            self._usage.generation_seconds = self._attempt.context.seconds - work.lead_seconds
            work.is_estimated = self._is_guess
            self._attempt.count(self._usage)


def _guess(file: UploadedFile) -> int:
    """Its seconds. The gateway decodes nothing, but a WAV file's header tells its rate."""
    rate = _BYTES_PER_SECOND
    with Path(file.path).open("rb") as data:
        # Only the start, since a file may be nothing but millions of empty chunks.
        start = io.BytesIO(data.read(4096))
    with suppress(wave.Error, EOFError, RuntimeError), wave.open(start) as header:
        rate = header.getframerate() * header.getnchannels() * header.getsampwidth() or rate
    return max(1, round(file.size / rate))
