"""POST /api/embed, and the older POST /api/embeddings"""

import asyncio
import math
import struct
from collections.abc import AsyncIterator, Iterable, Sequence

from pydantic_core import to_json

from gateway.apis.ollama.encode import nanoseconds
from gateway.apis.ollama.keep_alive import keep_alive, load_or_unload
from gateway.apis.ollama.upstream import embed_upstream
from gateway.errors import renaming
from gateway.http.replies import Whole
from gateway.http.routing import CurrentAttempt, Router
from gateway.inference.attempt import Attempt
from gateway.inference.vectors import embed
from schemas.ollama.common import ModelRequest, OllamaError
from schemas.ollama.embeddings import EmbedReply, EmbedRequest, OneEmbedding, OneEmbeddingRequest

Vectors = Iterable[Sequence[float]]

router = Router("any key", errors=OllamaError)


@router.inference("/api/embed", "embeddings", response_model=EmbedReply)
async def ollama_embed(body: EmbedRequest, attempt: CurrentAttempt) -> Whole:
    texts = [body.input] if isinstance(body.input, str) else body.input
    vectors, cut = await _embed(attempt, body, texts, body.dimensions or None, body.truncate)
    seconds, work = attempt.context.seconds, attempt.context.work
    envelope = EmbedReply(
        model=body.model,
        total_duration=nanoseconds(seconds),
        load_duration=nanoseconds(work.lead_seconds if work else seconds),
        prompt_eval_count=work.usage.prompt_tokens if work else 0,
        truncated=cut or None,
    )
    return Whole(_write(envelope, vectors))


@router.inference("/api/embeddings", "embeddings", response_model=OneEmbedding)
async def ollama_embed_one(body: OneEmbeddingRequest, attempt: CurrentAttempt) -> OneEmbedding:
    with renaming({"input": "prompt"}):
        vectors, _ = await _embed(attempt, body, [body.prompt] if body.prompt else [], None, None)
    return OneEmbedding(embedding=list(next(iter(vectors), [])))


async def _embed(
    attempt: Attempt,
    body: ModelRequest,
    texts: list[str],
    dimensions: int | None,
    truncate: bool | None,
) -> tuple[Vectors, Sequence[int]]:
    """The vectors, and the positions of the texts that were cut."""
    if not texts:
        await load_or_unload(attempt, body, "embed")
        return [], []
    kind = body.input_type if isinstance(body, EmbedRequest) else None
    if attempt.is_upstream(body.model):
        return await embed_upstream(attempt, body.model, texts, dimensions, kind), []
    result = await embed(attempt, body.model, texts, dimensions, input_type=kind, truncate=truncate)
    keep_alive(attempt, body)
    return (struct.unpack(f"<{len(each) // 4}f", each) for each in result.vectors), result.cut


async def _write(envelope: EmbedReply, vectors: Vectors) -> AsyncIterator[str]:
    """A row at a time, between other requests' turns. Ollama's all have a length of 1."""
    yield envelope.model_dump_json().removesuffix("]}")
    for at, vector in enumerate(vectors):
        length = math.hypot(*vector) or 1.0
        yield ("," if at else "") + to_json([each / length for each in vector]).decode()
        await asyncio.sleep(0)
    yield "]}"
