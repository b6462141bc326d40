"""What only this API asks of an upstream: raw prompts, embeddings, and calls that have no ids."""

from collections.abc import AsyncIterator

import msgspec

from gateway.chat.conversation import Message
from gateway.chat.events import Event, Finish, TextDelta, Usage
from gateway.chat.history import plain
from gateway.errors import GatewayError
from gateway.inference.attempt import Attempt
from gateway.inference.completion import TextRequest
from gateway.inference.generation import Generation
from gateway.inference.upstream.relay import Relay
from gateway.inference.upstream.replies import Json, choices_of
from gateway.models.upstream_errors import broken


class _Row(msgspec.Struct):
    embedding: list[float]
    index: int = 0


def give_ids(messages: list[Message]) -> None:
    """OpenAI's API needs each result to name its call. They are paired as for a template."""
    for message, paired in zip(messages, plain(messages, str), strict=True):
        message.call_id = paired.get("tool_call_id")
        for call, named in zip(message.calls, paired.get("tool_calls", []), strict=False):
            call.id = named["id"]


async def complete_upstream(attempt: Attempt, name: str, asked: TextRequest) -> Generation:
    settings = asked.settings
    if asked.output or asked.parts or settings.logprobs is not None:
        message = "`format`, `logprobs` and `images` are not passed on with a raw prompt."
        raise GatewayError(f"Another server runs this model, and {message}")
    fields = settings.sampling | {
        "model": name,
        "prompt": asked.prompts[0],
        "suffix": asked.suffix or None,
        "max_tokens": settings.max_tokens,
        "seed": settings.seed,
        "stop": settings.stop or None,
        "stream": True,
    }
    given = {field: value for field, value in fields.items() if value is not None}
    chunks = await Relay(attempt, "generate", "/completions", given).chunks()
    return Generation(_steps(attempt, chunks))


async def _steps(attempt: Attempt, chunks: AsyncIterator[Json]) -> AsyncIterator[list[Event]]:
    finish = Finish(0, "stop")
    async for chunk in chunks:
        for choice in choices_of(chunk):
            if (reason := choice.get("finish_reason")) in ("length", "content_filter"):
                finish = Finish(0, reason)
            if isinstance(text := choice.get("text"), str) and text:
                yield [TextDelta(0, text)]
    work = attempt.context.work
    assert work is not None
    usage = Usage(
        prompt_tokens=work.usage.prompt_tokens,
        cached_tokens=work.usage.cached_tokens,
        completion_tokens=work.usage.completion_tokens,
        reasoning_tokens=work.reasoning_tokens,
    )
    yield [finish, usage]


async def embed_upstream(
    attempt: Attempt, name: str, texts: list[str], dimensions: int | None, input_type: str | None
) -> list[list[float]]:
    fields = {"model": name, "input": texts} | ({"dimensions": dimensions} if dimensions else {})
    fields |= {"input_type": input_type} if input_type else {}
    body = await Relay(attempt, "embed", "/embeddings", fields).whole()
    try:
        rows = msgspec.convert(body["data"], list[_Row])
    except msgspec.ValidationError as error:
        raise broken(name, "sent something other than vectors") from error
    if len(rows) != len(texts):
        raise broken(name, f"sent {len(rows)} vectors for {len(texts)} texts")
    return [row.embedding for row in sorted(rows, key=lambda row: row.index)]
