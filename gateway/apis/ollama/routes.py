"""POST /api/chat and POST /api/generate"""

from gateway.apis.ollama.decode import NAMES, decode_chat, decode_question, decode_raw, is_raw
from gateway.apis.ollama.encode import Encoder, Shape, chat_line, generate_line
from gateway.apis.ollama.framing import JSON_LINES
from gateway.apis.ollama.keep_alive import keep_alive, load_or_unload
from gateway.apis.ollama.upstream import complete_upstream, give_ids
from gateway.chat.conversation import Message
from gateway.errors import renaming
from gateway.http.replies import Reply, Stream, Whole, headers_for
from gateway.http.routing import CurrentAttempt, Router
from gateway.inference.attempt import Attempt
from gateway.inference.chat import chat
from gateway.inference.completion import complete
from gateway.inference.generation import Generation
from schemas.ollama.common import OllamaError
from schemas.ollama.generation import (
    ChatLine,
    GenerateLine,
    GenerateRequest,
    GenerationRequest,
    ModelMessage,
    OllamaChatRequest,
)

router = Router("any key", errors=OllamaError)


@router.inference("/api/chat", "chat", response_model=ChatLine)
async def ollama_chat(body: OllamaChatRequest, attempt: CurrentAttempt) -> Reply:
    """One JSON object to a line, unless `stream` is false."""
    if not body.messages:
        return await _only_load(body, attempt, chat_line)
    conversation = await attempt.prepare(lambda: decode_chat(body))
    if attempt.is_upstream(body.model):
        await attempt.prepare(lambda: give_ids(conversation.messages))
    with renaming(NAMES):
        generation = await chat(attempt, body.model, conversation)
    return await _reply(body, attempt, generation, chat_line)


@router.inference("/api/generate", "text_completion", response_model=GenerateLine)
async def ollama_generate(body: GenerateRequest, attempt: CurrentAttempt) -> Reply:
    """One JSON object to a line, unless `stream` is false."""
    if not (body.prompt or body.suffix or body.images):
        return await _only_load(body, attempt, generate_line)
    if is_raw(body):
        run = complete_upstream if attempt.is_upstream(body.model) else complete
        with renaming(NAMES):
            asked = await attempt.prepare(lambda: decode_raw(body))
            generation = await run(attempt, body.model, asked)
        return await _reply(body, attempt, generation, generate_line)
    conversation = await attempt.prepare(lambda: decode_question(body))
    with renaming(NAMES | {"messages": "prompt"}):
        generation = await chat(attempt, body.model, conversation)
    return await _reply(body, attempt, generation, generate_line, conversation.messages)


async def _only_load(body: GenerationRequest, attempt: Attempt, shape: Shape) -> Reply:
    reason = await load_or_unload(attempt, body)
    return shape(ModelMessage(), model=body.model, done=True, done_reason=reason)


async def _reply(
    body: GenerationRequest,
    attempt: Attempt,
    generation: Generation,
    shape: Shape,
    history: list[Message] | None = None,
) -> Reply:
    keep_alive(attempt, body)
    encoder, headers = Encoder(shape, body.model, attempt, history), headers_for(generation)
    if body.stream:
        return Stream(encoder.steps(generation), JSON_LINES, headers, encoder.heartbeat)
    return Whole(await encoder.whole(generation), headers)
