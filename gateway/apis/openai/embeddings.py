"""POST /v1/embeddings"""

import base64
import struct
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse

from backends.base import Embed
from gateway.errors import APIError
from gateway.http.routing import new_router
from gateway.inference.attempt import Call, CurrentCall
from gateway.inference.cl100k import decode_cl100k
from gateway.inference.prompts import (
    check_characters,
    check_prompts,
    most_characters,
    tokenize_escaped,
)
from schemas.common import as_batch
from schemas.openai.embeddings import Embedding, EmbeddingList, EmbeddingRequest, EmbeddingUsage

MAX_INPUTS = 2048
_ROWS_PER_WRITE = 64

router = new_router("any key")


@router.post("/v1/embeddings", response_model=EmbeddingList)
async def create_embedding(body: EmbeddingRequest, call: CurrentCall) -> Response:
    info = (await call.admit(body.model, "embed", body.end_user)).info
    given = as_batch(body.input)
    if len(given) > MAX_INPUTS:
        raise APIError(f"`input` has {len(given)} items; the most is {MAX_INPUTS}.", param="input")
    if body.dimensions and body.dimensions > (info.dimensions or 0):
        message = f"`dimensions` is {body.dimensions}, but this model has {info.dimensions}."
        raise APIError(message, param="dimensions")
    inputs = await _to_tokens(call, given)
    check_prompts(info, inputs, "input", reply=0)
    await call.start(Embed(inputs, body.dimensions))
    event = await call.next()
    assert event is not None
    await call.settle()
    tokens = event.usage.prompt_tokens
    usage = EmbeddingUsage(prompt_tokens=tokens, total_tokens=tokens)
    envelope = EmbeddingList(model=body.model, usage=usage, data=[])
    parts = _write(envelope, event.vectors, body.encoding_format)
    return StreamingResponse(parts, media_type="application/json")


async def _to_tokens(call: Call, given: list[Any]) -> list[list[int]]:
    model = call.model
    limit = model.info.context if model.settings.overflow == "truncate" else None
    if not isinstance(given[0], str):
        if model.settings.token_arrays == "native":
            return [tokens[:limit] for tokens in given]
        given = await decode_cl100k(given)
    if limit:
        given = [text[: most_characters(model.info)] for text in given]
    check_characters(model.info, max(map(len, given)), "input")
    # A tokenizer that adds no special tokens would make nothing of an empty text.
    return await tokenize_escaped(
        call, lambda text: model.escaper.escape(text) or " ", given, limit
    )


async def _write(envelope: EmbeddingList, vectors: list[bytes], form: str) -> AsyncIterator[str]:
    """A few rows at a time: as Python floats, a large reply would take hundreds of megabytes."""
    yield envelope.model_dump_json().removesuffix("]}")
    for start in range(0, len(vectors), _ROWS_PER_WRITE):
        rows = enumerate(vectors[start : start + _ROWS_PER_WRITE], start)
        yield ("," if start else "") + ",".join(_row(index, vector, form) for index, vector in rows)
    yield "]}"


def _row(index: int, vector: bytes, form: str) -> str:
    if form == "base64":
        return Embedding(index=index, embedding=base64.b64encode(vector).decode()).model_dump_json()
    floats = list(struct.unpack(f"<{len(vector) // 4}f", vector))
    return Embedding(index=index, embedding=floats).model_dump_json()
