"""POST /v1/chat/completions"""

from gateway.apis.openai.chat.decode import decode_chat, names_for
from gateway.apis.openai.chat.encode import ChatEncoder
from gateway.apis.openai.passthrough import has_token_ids, passed_to
from gateway.apis.openai.replies import encode_reply
from gateway.errors import renaming
from gateway.http.replies import Reply
from gateway.http.routing import CurrentAttempt, Router, also_streams
from gateway.inference.chat import chat
from schemas.openai.chat import ChatCompletion, ChatRequest

router = Router("any key")


@router.inference(
    "/v1/chat/completions",
    "chat",
    passthrough=passed_to("/chat/completions", "generate"),
    has_token_ids=has_token_ids,
    response_model=ChatCompletion,
    responses=also_streams("ChatChunk"),
)
async def create_chat_completion(body: ChatRequest, attempt: CurrentAttempt) -> Reply:
    conversation = await attempt.prepare(lambda: decode_chat(body))
    with renaming(names_for(body)):
        generation = await chat(attempt, body.model, conversation, body.end_user)
    encoder = ChatEncoder(conversation, is_legacy=bool(body.functions))
    return await encode_reply(body, generation, encoder, attempt)
