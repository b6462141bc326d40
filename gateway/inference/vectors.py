"""Embeds texts, and scores documents against a query."""

import struct
from collections.abc import Callable
from itertools import takewhile
from typing import Any, NamedTuple

from backends.base import Detokenize, Embed, ModelInfo
from gateway.constraints import budget
from gateway.errors import GatewayError
from gateway.inference.attempt import Attempt
from gateway.inference.cl100k import decode_cl100k
from gateway.inference.framing import Framing
from gateway.inference.local import LocalExecutor
from gateway.inference.prompts import check_characters, check_prompts, most_characters

MAX_INPUTS = 2048
# The query is repeated for every document, so the size of the body does not bound this.
MAX_RERANK_TOKENS = 2**22
_CHARACTERS_PER_TOKEN = 4


class Embeddings(NamedTuple):
    # Little-endian float32, one for each input.
    vectors: list[bytes]
    tokens: int
    # The positions of the inputs that fill the context, where longer ones are cut to that.
    cut: list[int]


class Relevance(NamedTuple):
    model: str
    scores: list[float]
    tokens: int


async def embed(
    attempt: Attempt,
    name: str,
    inputs: list[Any],
    dimensions: int | None,
    user: str = "",
    input_type: str | None = None,
    *,
    truncate: bool | None = None,
) -> Embeddings:
    """`inputs` are all strings, or all lists of token ids.

    `input_type` picks their prompt, and `truncate` overrides the model's `overflow`.
    """
    executor = await LocalExecutor.admit(attempt, name, "embed", user)
    info = executor.model.info
    if len(inputs) > MAX_INPUTS:
        message = f"`input` has {len(inputs)} items; the most is {MAX_INPUTS}."
        raise GatewayError(message, param="input")
    if dimensions and dimensions > (info.dimensions or 0):
        message = f"`dimensions` is {dimensions}, but this model has {info.dimensions}."
        raise GatewayError(message, param="dimensions")
    if truncate is None:
        truncate = executor.model.settings.overflow == "truncate"
    limit = info.context if truncate else None
    tokens = await _to_tokens(executor, inputs, input_type, limit)
    check_prompts(info, tokens, "input", reply=0)
    event = await executor.run("embed", Embed(tokens, dimensions))
    cut = [at for at, each in enumerate(tokens) if len(each) == limit]
    return Embeddings(event.vectors, event.usage.prompt_tokens, cut)


async def rerank(
    attempt: Attempt, name: str | None, query: str, texts: list[str], cut: int | None, user: str
) -> Relevance:
    """`cut` is the most tokens that are read of each text."""
    executor = await LocalExecutor.admit(attempt, name, "rerank", user)
    framing = Framing(executor.model, None)
    make_pairs = _templated_pairs if framing.has_template else _joined_pairs
    event = await executor.run(
        "rerank", Embed(await make_pairs(executor, framing, query, texts, cut))
    )
    scores = [struct.unpack("<f", each)[0] for each in event.vectors]
    return Relevance(executor.model.name, scores, event.usage.prompt_tokens)


async def _joined_pairs(
    executor: LocalExecutor, framing: Framing, query: str, texts: list[str], cut: int | None
) -> list[list[int]]:
    info, most = executor.model.info, most_characters(executor.model.info)
    [asked] = await executor.tokenize(
        [query[:most]], framing.prompted, add_special=False, truncate=info.context
    )
    documents = await executor.tokenize(
        texts, lambda text: framing.quote(text[:most]), add_special=False, truncate=info.context
    )
    _check_total(sum(min(info.context, len(asked) + len(each)) for each in documents))
    return await executor.attempt.prepare(
        lambda: [_pair(info, asked, each[:cut]) for each in budget.each(documents)]
    )


async def _templated_pairs(
    executor: LocalExecutor, framing: Framing, query: str, texts: list[str], cut: int | None
) -> list[list[int]]:
    info, most = executor.model.info, most_characters(executor.model.info)
    if cut:
        kept = await executor.tokenize(
            texts, lambda text: framing.quote(text[:most]), add_special=False, truncate=cut
        )
        starts = (await executor.ask(Detokenize(kept))).texts
        parts = zip(texts, starts, kept, strict=True)
        texts = [start if len(tokens) == cut else text for text, start, tokens in parts]
    # Before the query is written out for every document.
    characters = sum(min(len(query), most) + min(len(text), most) for text in texts)
    _check_total(characters // _CHARACTERS_PER_TOKEN)
    pairs = await _render(
        executor, texts, lambda text: framing.pair(query[:most], text[:most]), info.context
    )
    _check_total(sum(map(len, pairs)))
    return pairs


async def _render(
    executor: LocalExecutor, texts: list[str], render: Callable[[str], str], limit: int | None
) -> list[list[int]]:
    """A text that is cut keeps the template's ending, which is where the model answers."""
    inputs = await executor.tokenize(texts, render, add_special=False, truncate=limit)
    if not limit or max(map(len, inputs)) < limit:
        return inputs
    samples = await executor.tokenize(["0", "a b c"], render, add_special=False)
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(*map(reversed, samples), strict=False))
    ending = [token for token, _ in shared][:limit][::-1]
    return [each[: limit - len(ending)] + ending if len(each) == limit else each for each in inputs]


def _check_total(tokens: int) -> None:
    if tokens > MAX_RERANK_TOKENS:
        message = f"The query and documents make over {MAX_RERANK_TOKENS} tokens."
        raise GatewayError(f"{message} Split the request.", param="documents")


async def _to_tokens(
    executor: LocalExecutor, given: list[Any], input_type: str | None, limit: int | None
) -> list[list[int]]:
    model, framing = executor.model, Framing(executor.model, input_type)
    if not isinstance(given[0], str):
        if model.settings.token_arrays == "native":
            if input_type and framing.prompt:
                message = "Token ids are read as they are, so `input_type` cannot add its prompt."
                raise GatewayError(message, param="input_type")
            return [tokens[:limit] for tokens in given]
        given = await decode_cl100k(given, executor.attempt.prepare)
    if limit:
        given = [text[: most_characters(model.info)] for text in given]
    check_characters(model.info, max(map(len, given)), "input")
    if framing.has_template:
        return await _render(executor, given, framing.single, limit)
    return await executor.tokenize(given, framing.single, add_special=True, truncate=limit)


def _pair(info: ModelInfo, query: list[int], document: list[int]) -> list[int]:
    before, between, after = info.vocabulary.pair_frame or ([], [], [])
    room = info.context - len(before + between + after)
    # As the tokenizers library cuts: an odd token goes to the longer.
    half = (room + (len(query) > len(document))) // 2
    query = query[: max(half, room - len(document))]
    second = (*document[: room - len(query)], *after)
    return [
        *before,
        *query,
        *between,
        *(token + info.vocabulary.second_segment for token in second),
    ]
