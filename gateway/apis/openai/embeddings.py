"""POST /v1/embeddings"""

import base64
import struct
from collections.abc import AsyncIterator

from gateway.apis.openai.passthrough import has_token_ids, passed_to
from gateway.http.replies import Whole
from gateway.http.routing import CurrentAttempt, Router
from gateway.inference.vectors import embed
from schemas.common import as_batch
from schemas.openai.embeddings import Embedding, EmbeddingList, EmbeddingRequest, EmbeddingUsage

_ROWS_PER_WRITE = 64

router = Router("any key")


@router.inference(
    "/v1/embeddings",
    "embeddings",
    passthrough=passed_to("/embeddings", "embed"),
    has_token_ids=has_token_ids,
    response_model=EmbeddingList,
)
async def create_embedding(body: EmbeddingRequest, attempt: CurrentAttempt) -> Whole:
    inputs = as_batch(body.input)
    result = await embed(
        attempt, body.model, inputs, body.dimensions, body.end_user, body.input_type
    )
    usage = EmbeddingUsage(prompt_tokens=result.tokens, total_tokens=result.tokens)
    envelope = EmbeddingList(model=body.model, usage=usage, data=[])
    return Whole(_write(envelope, result.vectors, body.encoding_format))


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
