"""POST /v1/chat/completions"""

from fastapi import Response

from gateway.http.routing import also_streams, new_router
from gateway.inference.attempt import CurrentCall
from gateway.inference.chat import start_chat
from gateway.inference.generation import respond
from schemas.openai.chat import ChatCompletion, ChatRequest

router = new_router("any key")


@router.post(
    "/v1/chat/completions", response_model=ChatCompletion, responses=also_streams("ChatChunk")
)
async def create_chat_completion(body: ChatRequest, call: CurrentCall) -> Response:
    return await respond(call, body, *await start_chat(call, body))
