"""POST /v1/chat/completions"""

import asyncio
from typing import Any

from fastapi import Response

from backends.base import Candidate, Delta, TokenScore
from gateway.call import CurrentCall
from gateway.generation import build_request, generate, token_text
from gateway.prompts import check_characters, check_prompts, tokenize
from gateway.routes.base import also_streams, new_router
from schemas.chat import (
    ChatChoice,
    ChatChunk,
    ChatCompletion,
    ChatDelta,
    ChatLogprobs,
    ChatRequest,
    ChunkChoice,
    ReplyMessage,
    TokenLogprob,
    TopLogprob,
)

router = new_router()


@router.post(
    "/v1/chat/completions", response_model=ChatCompletion, responses=also_streams("ChatChunk")
)
async def create_chat_completion(body: ChatRequest, call: CurrentCall) -> Response:
    model = call.admit(body.model, "generate")
    check_characters(model.info, sum(len(message.text) for message in body.messages), "messages")
    effort = {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}
    text = await asyncio.to_thread(
        model.chat.render, body.messages, effort | body.chat_template_kwargs
    )
    prompts = await tokenize(call, [text], add_special=False)
    check_prompts(model.info, prompts, "messages", reply=1)
    logprobs = body.top_logprobs if body.logprobs else None
    request = build_request(model, body, prompts, logprobs=logprobs, starts_text=True)
    return await generate(call, body, request, _ChatDialect(body.logprobs))


class _ChatDialect:
    id_prefix = "chatcmpl"

    def __init__(self, wants_logprobs: bool) -> None:
        self._wants_logprobs = wants_logprobs

    def opening(self, index: int) -> ChunkChoice:
        return ChunkChoice(index=index, delta=ChatDelta(role="assistant", content=""))

    def piece(self, delta: Delta) -> ChunkChoice:
        return ChunkChoice(
            index=delta.index,
            delta=ChatDelta(content=delta.text or None),
            logprobs=_logprobs(delta.scores) if delta.scores else None,
            finish_reason=delta.finish_reason,
        )

    def chunk(self, choices: list[ChunkChoice], **fields: Any) -> ChatChunk:
        return ChatChunk(choices=choices, **fields)

    def whole(self, choices: list[Delta], **fields: Any) -> ChatCompletion:
        return ChatCompletion(choices=list(map(self._choice, choices)), **fields)

    def _choice(self, delta: Delta) -> ChatChoice:
        assert delta.finish_reason is not None
        return ChatChoice(
            index=delta.index,
            message=ReplyMessage(content=delta.text),
            logprobs=_logprobs(delta.scores) if self._wants_logprobs else None,
            finish_reason=delta.finish_reason,
        )


def _logprobs(scores: list[TokenScore]) -> ChatLogprobs:
    content = [
        TokenLogprob(**_fields(score), top_logprobs=[TopLogprob(**_fields(c)) for c in score.top])
        for score in scores
        if score.shown
    ]
    return ChatLogprobs(content=content)


def _fields(token: TokenScore | Candidate) -> dict[str, Any]:
    return {"token": token_text(token.piece), "logprob": token.logprob, "bytes": list(token.piece)}
