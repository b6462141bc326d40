"""POST /v1/messages and POST /v1/messages/count_tokens"""

import secrets
from collections.abc import AsyncIterator, Sequence

from pydantic import BaseModel

from gateway.apis.anthropic.decode import decode_prompt, decode_request, wants_thinking
from gateway.apis.anthropic.encode import MessageEncoder, Thoughts
from gateway.apis.anthropic.tools import omitted_tools
from gateway.http.replies import Reply, Stream, Whole, headers_for
from gateway.http.routing import CurrentAttempt, Router
from gateway.inference.attempt import Attempt
from gateway.inference.chat import chat, count_tokens
from gateway.inference.generation import Generation
from schemas.anthropic.replies import AnthropicError, AssistantMessage, MessageUsage, TokenCount
from schemas.anthropic.requests import MessagesPrompt, MessagesRequest

router = Router("any key", errors=AnthropicError)


@router.inference("/v1/messages", "chat", response_model=AssistantMessage)
async def create_message(body: MessagesRequest, attempt: CurrentAttempt) -> Reply:
    """Anthropic's Messages API. With `stream`, the reply is its server-sent events."""
    is_upstream = attempt.is_upstream(body.model)
    conversation = await attempt.prepare(lambda: decode_request(body, is_upstream))
    generation = await chat(attempt, body.model, conversation, body.metadata.user_id)
    encoder = _encoder(body, generation, attempt)
    headers = headers_for(generation, omitted_tools(body))
    if body.stream:
        return Stream(_steps(generation, encoder), encoder, headers, encoder.heartbeat)
    async for step in generation.steps:
        encoder.encode(step)
    return Whole(encoder.message.model_dump_json(), headers)


@router.inference("/v1/messages/count_tokens", None)
async def count_message_tokens(body: MessagesPrompt, attempt: CurrentAttempt) -> TokenCount:
    """The length of the prompt that a request would make. It is not billed."""
    is_upstream = attempt.is_upstream(body.model)
    conversation = await attempt.prepare(lambda: decode_prompt(body, is_upstream))
    return TokenCount(input_tokens=await count_tokens(attempt, body.model, conversation))


def _encoder(body: MessagesRequest, generation: Generation, attempt: Attempt) -> MessageEncoder:
    attempt.context.reply_id = id_ = f"msg_{secrets.token_hex(16)}"
    # How much of the prompt is cached is known only later, and `message_delta` corrects this.
    usage = MessageUsage(input_tokens=generation.prompt_tokens)
    message = AssistantMessage(id=id_, model=body.model, usage=usage)
    model = attempt.find(body.model).model
    context = model.info.context if model.info else model.settings.context
    return MessageEncoder(message, _thoughts(body), body.max_tokens, context)


def _thoughts(body: MessagesRequest) -> Thoughts:
    # Programs that ask for no thinking take the first block for the text, whatever the model.
    if not wants_thinking(body):
        return "dropped"
    return "omitted" if body.thinking and body.thinking.display == "omitted" else "shown"


async def _steps(
    generation: Generation, encoder: MessageEncoder
) -> AsyncIterator[Sequence[BaseModel]]:
    yield encoder.encode([])
    async for step in generation.steps:
        yield encoder.encode(step)
