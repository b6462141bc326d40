"""POST /v1/chat/completions"""

from fastapi import Response

from gateway.call import Call, CurrentCall
from gateway.chat.dialect import ChatDialect
from gateway.errors import APIError
from gateway.generation import build_request, generate
from gateway.overflow import fit_chat
from gateway.prompts import check_characters, check_prompts, tokenize
from gateway.routes.base import also_streams, new_router
from schemas.chat import ChatCompletion, ChatRequest

# In contexts. It is searched after each wrong guess.
LONGEST_PREDICTION = 4

router = new_router("any key")


@router.post(
    "/v1/chat/completions", response_model=ChatCompletion, responses=also_streams("ChatChunk")
)
async def create_chat_completion(body: ChatRequest, call: CurrentCall) -> Response:
    model = await call.admit(body.model, "generate", body.end_user)
    plan, prompt, dropped = await fit_chat(call, body)
    check_prompts(model.info, [prompt], "messages", reply=1)
    request = build_request(
        model,
        body,
        [prompt],
        logprobs=body.top_logprobs if body.logprobs else None,
        starts_text=not plan.shape.has_answer,
        markers=model.chat.markers,
        prediction=await _read_prediction(call, body.prediction.text) if body.prediction else [],
    )
    dialect = ChatDialect(plan, body.n, body.logprobs)
    return await generate(call, body, request, dialect, plan.constraint, dropped)


async def _read_prediction(call: Call, text: str) -> list[int]:
    check_characters(call.model.info, len(text), "prediction")
    [tokens] = await tokenize(call, [call.model.escaper.escape(text)], add_special=False)
    if len(tokens) > (most := LONGEST_PREDICTION * call.model.info.context):
        message = f"`prediction` has {len(tokens)} tokens; the most for this model is {most}."
        raise APIError(message, param="prediction")
    return tokens
