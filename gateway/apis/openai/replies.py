"""One stream of a job's deltas, sent as events or folded into a whole reply."""

import time
import uuid
from collections.abc import AsyncIterator
from typing import Any, Protocol

from pydantic import BaseModel

from backends.base import Delta, Usage
from gateway.inference.attempt import Call
from schemas.common import Timings
from schemas.openai.generation import (
    CompletionTokensDetails,
    CompletionUsage,
    Dropped,
    PromptTokensDetails,
)


class Dialect(Protocol):
    """How one API words a reply. `fields` are those of GenerationReply."""

    id_prefix: str

    @property
    def reasoning_tokens(self) -> int: ...

    def opening(self, index: int) -> Any:
        """The choice that a stream sends before the model has written anything, if any."""

    def pieces(self, delta: Delta) -> list[Any]:
        """The choices of the chunks that a delta makes. An empty delta is a heartbeat."""

    def chunk(self, choices: list[Any], **fields: Any) -> BaseModel: ...

    def whole(self, choices: list[list[Any]], **fields: Any) -> BaseModel:
        """The fold of each choice's pieces."""


class Reply:
    def __init__(
        self, call: Call, dialect: Dialect, model: str, choices: int, dropped: Dropped
    ) -> None:
        self._dropped = dropped
        self._call = call
        call.read_leftovers = self._read
        self._dialect = dialect
        self._choices = range(choices)
        call.work.reply_id = f"{dialect.id_prefix}-{uuid.uuid4().hex}"
        self._fields = {"id": call.work.reply_id, "created": int(time.time()), "model": model}

    async def whole(self) -> BaseModel:
        """The fold of what `chunks` would have sent."""
        pieces: list[list[Any]] = [[] for _ in self._choices]
        while event := await self._call.next():
            for piece in self._read(event.deltas):
                pieces[piece.index].append(piece)
            if event.done:
                break
        assert event is not None
        await self._call.settle()
        totals = {"usage": _usage(event.usage, self._dialect), **self._extras(event.usage)}
        return self._dialect.whole(pieces, **self._fields, **totals)

    async def chunks(self, heartbeat: float, include_usage: bool) -> AsyncIterator[list[BaseModel]]:
        """What each step added. A choice gets a chunk of its own: clients read only the first."""
        openings = filter(None, map(self._dialect.opening, self._choices))
        yield [self._chunk([choice]) for choice in openings]
        unfinished, spoke_at = set(self._choices), time.monotonic()
        while True:
            event = await self._call.next(max(0, spoke_at + heartbeat - time.monotonic()))
            # Clients time out on silence, and do not count SSE comments as a sign of life.
            deltas = event.deltas if event else [Delta(min(unfinished))]
            unfinished -= {delta.index for delta in deltas if delta.finish_reason}
            pieces = [[piece] for piece in self._read(deltas)]
            if event and event.done:
                break
            if pieces:
                spoke_at = time.monotonic()
                yield list(map(self._chunk, pieces))
        # The last `finish_reason` is among these pieces, so no client has its reply whole yet.
        await self._call.settle()
        totals = self._extras(event.usage)
        if include_usage:
            pieces.append([])
            totals["usage"] = _usage(event.usage, self._dialect)
        yield [*map(self._chunk, pieces[:-1]), self._chunk(pieces[-1], **totals)]

    def _read(self, deltas: list[Delta]) -> list[Any]:
        pieces = [piece for delta in deltas for piece in self._dialect.pieces(delta)]
        work = self._call.work
        work.reasoning_tokens = self._dialect.reasoning_tokens
        work.finish_reasons |= {p.index: p.finish_reason for p in pieces if p.finish_reason}
        return pieces

    def _extras(self, usage: Usage) -> dict[str, BaseModel]:
        extras: dict[str, BaseModel] = {"timings": timings(usage)}
        if self._dropped.tokens is not None:
            self._dropped.tokens += usage.dropped_tokens
        if self._dropped.messages or self._dropped.tokens:
            extras["dropped"] = self._dropped
        return extras

    def _chunk(self, choices: list[Any], **totals: BaseModel) -> BaseModel:
        return self._dialect.chunk(choices, **self._fields, **totals)


def _usage(usage: Usage, dialect: Dialect) -> CompletionUsage:
    return CompletionUsage(
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=usage.completion_tokens,
        total_tokens=usage.prompt_tokens + usage.completion_tokens,
        prompt_tokens_details=PromptTokensDetails(cached_tokens=usage.cached_tokens),
        completion_tokens_details=CompletionTokensDetails(
            reasoning_tokens=dialect.reasoning_tokens,
            accepted_prediction_tokens=usage.accepted_tokens,
            rejected_prediction_tokens=usage.rejected_tokens,
        ),
    )


def timings(usage: Usage) -> Timings:
    # The first token comes out of the prompt's pass.
    later_tokens, seconds = max(0, usage.completion_tokens - 1), usage.generation_seconds
    return Timings(
        queue_ms=round(usage.queue_seconds * 1000, 2),
        prompt_ms=round(usage.prompt_seconds * 1000, 2),
        generation_ms=round(seconds * 1000, 2),
        forward_passes=usage.passes,
        tokens_per_second=round(later_tokens / seconds, 2) if seconds else 0.0,
    )


def token_text(piece: bytes) -> str:
    """A token that is part of a character is spelled as OpenAI spells it."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
