"""What the replies of chat and text completions share: their envelope, usage and stream."""

import secrets
import time
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any, Protocol

from pydantic import BaseModel

from gateway.apis.openai.errors import error_detail
from gateway.chat.events import Choice, ChoiceEvent, Finish, Usage
from gateway.errors import GatewayError
from gateway.http.replies import Reply, ServerSentEvents, Stream, Whole, headers_for, whole
from gateway.inference.attempt import Attempt
from gateway.inference.generation import Generation
from schemas.common import ErrorReply
from schemas.openai.generation import (
    CompletionTokensDetails,
    CompletionUsage,
    GenerationRequest,
    PromptTokensDetails,
)


class _Chunks(ServerSentEvents):
    ending = "data: [DONE]\n\n"

    def failure(self, error: GatewayError) -> list[BaseModel]:
        return [ErrorReply(error=error_detail(error))]


CHUNKS = _Chunks()


class ChoiceEncoder(Protocol):
    """Words the items of a reply's `choices`."""

    id_prefix: str
    whole_type: type[BaseModel]
    chunk_type: type[BaseModel]

    def whole(self, index: int, choice: Choice) -> BaseModel: ...

    def opening(self, index: int) -> BaseModel | None:
        """What a stream sends before the model has written anything."""

    def piece(self, event: ChoiceEvent) -> BaseModel: ...

    def empty(self, index: int) -> BaseModel: ...


async def encode_reply(
    body: GenerationRequest, generation: Generation, encoder: ChoiceEncoder, attempt: Attempt
) -> Reply:
    context = attempt.context
    context.reply_id = f"{encoder.id_prefix}-{secrets.token_hex(16)}"
    fields = {"id": context.reply_id, "created": int(time.time()), "model": body.model}
    if body.stream:
        chunks = _ChunkStream(encoder, fields, generation.choices)
        steps = chunks.steps(generation, body.stream_options.include_usage)
        return Stream(steps, CHUNKS, headers_for(generation), chunks.heartbeat)
    choices, usage = await generation.whole()
    fields |= _totals(usage, True)
    if generation.has_scores:
        envelope = encoder.whole_type(choices=[], **fields)
        return Whole(_in_parts(envelope, choices, encoder, attempt), headers_for(generation))
    worded = [encoder.whole(index, choice) for index, choice in enumerate(choices)]
    return whole(encoder.whole_type(choices=worded, **fields), generation)


async def _in_parts(
    envelope: BaseModel, choices: list[Choice], encoder: ChoiceEncoder, attempt: Attempt
) -> AsyncIterator[str]:
    """Logprobs make a reply hundreds of times as large, so one choice is worded at a time."""

    def word(index: int) -> str:
        return ("," if index else "") + encoder.whole(index, choices[index]).model_dump_json()

    yield envelope.model_dump_json().removesuffix("]}")
    for index in range(len(choices)):
        yield await attempt.encode(partial(word, index))
    yield "]}"


class _ChunkStream:
    """A choice gets a chunk of its own, since clients read only the first of a chunk's."""

    def __init__(self, encoder: ChoiceEncoder, fields: dict[str, Any], choices: int) -> None:
        self._encoder, self._fields = encoder, fields
        self._unfinished = set(range(choices))

    async def steps(
        self, generation: Generation, include_usage: bool
    ) -> AsyncIterator[Sequence[BaseModel]]:
        openings = filter(None, map(self._encoder.opening, range(generation.choices)))
        yield [self._chunk([each]) for each in openings]
        async for events in generation.steps:
            pieces = [[self._encoder.piece(e)] for e in events if isinstance(e, ChoiceEvent)]
            self._unfinished -= {each.choice for each in events if isinstance(each, Finish)}
            if not isinstance(usage := events[-1], Usage):
                yield list(map(self._chunk, pieces))
                continue
            *earlier, last = [*pieces, []] if include_usage else pieces
            yield [*map(self._chunk, earlier), self._chunk(last, **_totals(usage, include_usage))]

    def heartbeat(self) -> list[BaseModel]:
        """An empty delta, since clients do not count SSE comments as a sign of life."""
        return [self._chunk([self._encoder.empty(min(self._unfinished, default=0))])]

    def _chunk(self, choices: list[BaseModel], **totals: Any) -> BaseModel:
        return self._encoder.chunk_type(choices=choices, **self._fields, **totals)


def _totals(usage: Usage, with_counts: bool) -> dict[str, Any]:
    counts = CompletionUsage(
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=usage.completion_tokens,
        total_tokens=usage.prompt_tokens + usage.completion_tokens,
        prompt_tokens_details=PromptTokensDetails(cached_tokens=usage.cached_tokens),
        completion_tokens_details=CompletionTokensDetails(
            reasoning_tokens=usage.reasoning_tokens,
            accepted_prediction_tokens=usage.accepted_prediction_tokens,
            rejected_prediction_tokens=usage.rejected_prediction_tokens,
        ),
    )
    extras = {"timings": usage.timings, "dropped": usage.dropped}
    return extras | {"usage": counts if with_counts else None}


def token_text(piece: bytes) -> str:
    """A token that is part of a character is spelled as OpenAI spells it."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
