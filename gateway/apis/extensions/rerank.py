"""POST /v1/rerank"""

import struct

from backends.base import Embed, ModelInfo
from gateway.errors import APIError
from gateway.http.routing import new_router
from gateway.inference.attempt import Call, CurrentCall
from gateway.inference.prompts import most_characters, tokenize
from schemas.rerank import Document, Ranked, Ranking, RerankRequest, RerankUsage

# The query is repeated for every document, so the size of the body does not bound this.
MAX_TOKENS = 2**22

router = new_router("any key")


@router.post("/v2/rerank", include_in_schema=False)
@router.post("/v1/rerank")
async def rerank(body: RerankRequest, call: CurrentCall) -> Ranking:
    """A query and a document that are too long together are cut, the longer first."""
    await call.admit(body.model, "rerank", body.end_user)
    texts = body.texts
    scores, tokens = await _score(call, body, texts) if texts else ([], 0)
    best = sorted(range(len(texts)), key=lambda at: -scores[at])[: body.top_n]
    results = [
        Ranked(
            index=at,
            relevance_score=scores[at],
            document=Document(text=texts[at]) if body.return_documents else None,
        )
        for at in best
    ]
    usage = RerankUsage(prompt_tokens=tokens, total_tokens=tokens)
    return Ranking(
        id=call.visit.id, model=body.model or call.model.name, usage=usage, results=results
    )


async def _score(call: Call, body: RerankRequest, texts: list[str]) -> tuple[list[float], int]:
    info, escape = call.model.info, call.model.escaper.escape
    most = most_characters(info)
    escaped = await call.prepare(
        lambda: [escape(text[:most]) for text in (body.query, *texts)], is_simple=True
    )
    query, *documents = await tokenize(call, escaped, add_special=False, truncate=info.context)
    if sum(min(info.context, len(query) + len(each)) for each in documents) > MAX_TOKENS:
        message = f"The query and documents make over {MAX_TOKENS} tokens. Split the request."
        raise APIError(message, param="documents")
    pairs = await call.prepare(
        lambda: [_pair(info, query, each[: body.max_tokens_per_doc]) for each in documents],
        is_simple=True,
    )
    await call.start(Embed(pairs))
    event = await call.next()
    assert event is not None
    await call.settle()
    return [struct.unpack("<f", each)[0] for each in event.vectors], event.usage.prompt_tokens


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
