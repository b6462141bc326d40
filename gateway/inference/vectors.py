"""Embeds texts, and scores documents against a query."""

import struct
from typing import Any, NamedTuple

from backends.base import Embed, ModelInfo
from gateway.constraints import budget
from gateway.errors import GatewayError
from gateway.inference.attempt import Attempt
from gateway.inference.cl100k import decode_cl100k
from gateway.inference.local import LocalExecutor
from gateway.inference.prompts import check_characters, check_prompts, most_characters

MAX_INPUTS = 2048
# The query is repeated for every document, so the size of the body does not bound this.
MAX_RERANK_TOKENS = 2**22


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
    *,
    truncate: bool | None = None,
) -> Embeddings:
    """`inputs` are all strings, or all lists of token ids. `truncate` overrides `overflow`."""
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
    check_prompts(info, tokens := await _to_tokens(executor, inputs, limit), "input", reply=0)
    event = await executor.run("embed", Embed(tokens, dimensions))
    cut = [at for at, each in enumerate(tokens) if len(each) == limit]
    return Embeddings(event.vectors, event.usage.prompt_tokens, cut)


async def rerank(
    attempt: Attempt, name: str | None, query: str, texts: list[str], cut: int | None, user: str
) -> Relevance:
    """`cut` is the most tokens that are read of each text."""
    executor = await LocalExecutor.admit(attempt, name, "rerank", user)
    model, info, most = executor.model, executor.model.info, most_characters(executor.model.info)
    asked, *documents = await executor.tokenize(
        [query, *texts],
        lambda text: model.escaper.escape(text[:most]),
        add_special=False,
        truncate=info.context,
    )
    if sum(min(info.context, len(asked) + len(each)) for each in documents) > MAX_RERANK_TOKENS:
        message = f"The query and documents make over {MAX_RERANK_TOKENS} tokens."
        raise GatewayError(f"{message} Split the request.", param="documents")
    pairs = await attempt.prepare(
        lambda: [_pair(info, asked, each[:cut]) for each in budget.each(documents)]
    )
    event = await executor.run("rerank", Embed(pairs))
    scores = [struct.unpack("<f", each)[0] for each in event.vectors]
    return Relevance(model.name, scores, event.usage.prompt_tokens)


async def _to_tokens(
    executor: LocalExecutor, given: list[Any], limit: int | None
) -> list[list[int]]:
    model = executor.model
    if not isinstance(given[0], str):
        if model.settings.token_arrays == "native":
            return [tokens[:limit] for tokens in given]
        given = await decode_cl100k(given, executor.attempt.prepare)
    if limit:
        given = [text[: most_characters(model.info)] for text in given]
    check_characters(model.info, max(map(len, given)), "input")
    # A tokenizer that adds no special tokens would make nothing of an empty text.
    return await executor.tokenize(
        given, lambda text: model.escaper.escape(text) or " ", add_special=True, truncate=limit
    )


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
