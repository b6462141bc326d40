"""From a chat's body to its running job, for each API that is a chat underneath."""

from gateway.apis.openai.chat.encode import ChatDialect
from gateway.apis.openai.replies import Reply
from gateway.errors import APIError
from gateway.inference.attempt import Call
from gateway.inference.generation import build_request, start
from gateway.inference.overflow import fit_chat
from gateway.inference.prompts import check_characters, check_prompts, tokenize
from schemas.openai.chat import ChatRequest

# In contexts. It is searched after each wrong guess.
LONGEST_PREDICTION = 4


async def start_chat(
    call: Call, body: ChatRequest, *, truncate: bool = False
) -> tuple[Reply, dict[str, str]]:
    """`truncate` drops old turns even where the model's settings do not."""
    model = await call.admit(body.model, "generate", body.end_user)
    plan, prompt, dropped = await fit_chat(call, body, truncate=truncate)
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
    headers = await start(call, request, plan.constraint)
    dialect = ChatDialect(plan, body.n, body.logprobs)
    return Reply(call, dialect, body.model, body.n, dropped), headers


async def _read_prediction(call: Call, text: str) -> list[int]:
    check_characters(call.model.info, len(text), "prediction")
    [tokens] = await tokenize(call, [call.model.escaper.escape(text)], add_special=False)
    if len(tokens) > (most := LONGEST_PREDICTION * call.model.info.context):
        message = f"`prediction` has {len(tokens)} tokens; the most for this model is {most}."
        raise APIError(message, param="prediction")
    return tokens
