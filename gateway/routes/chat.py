"""POST /v1/chat/completions"""

from fastapi import Response

from gateway.call import CurrentCall
from gateway.chat.dialect import ChatDialect
from gateway.chat.plan import plan_chat
from gateway.generation import build_request, generate
from gateway.prompts import check_characters, check_prompts, tokenize
from gateway.routes.base import also_streams, new_router
from schemas.chat import ChatCompletion, ChatPrompt, ChatRequest

_COSTLY_FIELDS = ChatPrompt.model_fields.keys() - {"messages"}

router = new_router("any key")


@router.post(
    "/v1/chat/completions", response_model=ChatCompletion, responses=also_streams("ChatChunk")
)
async def create_chat_completion(body: ChatRequest, call: CurrentCall) -> Response:
    model = call.admit(body.model, "generate", body.end_user)
    check_characters(model.info, sum(len(message.text) for message in body.messages), "messages")
    is_simple = body.model_fields_set.isdisjoint(_COSTLY_FIELDS)
    plan = await call.prepare(lambda: plan_chat(model.chat, body), is_simple=is_simple)
    # Tools and schemas are part of the prompt too.
    check_characters(model.info, len(plan.prompt), "messages")
    prompts = await tokenize(call, [plan.prompt], add_special=False)
    check_prompts(model.info, prompts, "messages", reply=1)
    request = build_request(
        model,
        body,
        prompts,
        logprobs=body.top_logprobs if body.logprobs else None,
        starts_text=not plan.shape.has_answer,
        markers=model.chat.markers,
    )
    return await generate(
        call, body, request, ChatDialect(plan, body.n, body.logprobs), plan.constraint
    )
