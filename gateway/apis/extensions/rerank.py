"""POST /v1/rerank"""

from gateway.apis.openai.passthrough import passed_to
from gateway.http.routing import CurrentAttempt, Router
from gateway.inference import vectors
from schemas.rerank import Document, Ranked, Ranking, RerankRequest, RerankUsage

router = Router("any key")
_PASS_ON = passed_to("/rerank", "rerank")


@router.inference("/v2/rerank", "rerank", passthrough=_PASS_ON, include_in_schema=False)
@router.inference("/v1/rerank", "rerank", passthrough=_PASS_ON)
async def rerank(body: RerankRequest, attempt: CurrentAttempt) -> Ranking:
    """A query and a document that are too long together are cut, the longer first."""
    texts = body.texts
    model, scores, tokens = await vectors.rerank(
        attempt, body.model, body.query, texts, body.max_tokens_per_doc, body.end_user
    )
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
    return Ranking(id=attempt.context.id, model=body.model or model, usage=usage, results=results)
