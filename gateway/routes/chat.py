"""POST /v1/chat/completions"""

from fastapi import Response

from gateway.call import CurrentCall
from gateway.chat.starting import start_chat
from gateway.generation import respond
from gateway.routes.base import also_streams, new_router
from schemas.chat import ChatCompletion, ChatRequest

router = new_router("any key")


@router.post(
    "/v1/chat/completions", response_model=ChatCompletion, responses=also_streams("ChatChunk")
)
async def create_chat_completion(body: ChatRequest, call: CurrentCall) -> Response:
    return await respond(call, body, *await start_chat(call, body))
