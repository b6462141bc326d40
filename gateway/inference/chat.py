"""Answers a conversation, on a local model or on an upstream."""

from gateway.chat.conversation import Conversation
from gateway.chat.parser import ChatParser
from gateway.errors import GatewayError
from gateway.inference.attempt import Attempt
from gateway.inference.generation import Generation, build_request, generate
from gateway.inference.local import LocalExecutor
from gateway.inference.overflow import fit_chat
from gateway.inference.prompts import check_characters, check_prompts
from gateway.inference.thinking import thinking_for
from gateway.inference.upstream.chat import chat_upstream, count_upstream

# In contexts. It is searched after each wrong guess.
LONGEST_PREDICTION = 4


async def chat(
    attempt: Attempt, name: str, conversation: Conversation, user: str = ""
) -> Generation:
    """`user` is for whom the key's holder is calling, which goes in the ledger."""
    if attempt.is_upstream(name):
        return await chat_upstream(attempt, name, conversation, user)
    executor = await LocalExecutor.admit(attempt, name, "generate", user)
    conversation, plan, prompt, images, dropped = await fit_chat(executor, conversation)
    check_prompts(executor.model.info, [prompt], "messages", reply=1, has_images=bool(images))
    request = build_request(
        executor.model,
        conversation.settings,
        [prompt],
        images=images,
        starts_text=not plan.shape.has_answer,
        markers=executor.model.chat.reply.markers,
        thinking=thinking_for(executor.model, conversation, plan.shape),
        prediction=await _read_prediction(executor, conversation.prediction),
    )
    parsers = [ChatParser(plan.shape) for _ in range(request.n)]
    return await generate(
        executor, request, plan.constraint, parsers, dropped, (conversation, plan.prompt)
    )


async def count_tokens(attempt: Attempt, name: str, conversation: Conversation) -> int:
    """The length of the prompt that a conversation makes. It is not billed."""
    if attempt.is_upstream(name):
        return await count_upstream(attempt, name, conversation)
    executor = await LocalExecutor.admit(attempt, name, "generate")
    return len((await fit_chat(executor, conversation)).tokens)


async def _read_prediction(executor: LocalExecutor, text: str) -> list[int]:
    if not text:
        return []
    model = executor.model
    check_characters(model.info, len(text), "prediction")
    [tokens] = await executor.tokenize([text], model.escaper.escape, add_special=False)
    if len(tokens) > (most := LONGEST_PREDICTION * model.info.context):
        message = f"`prediction` has {len(tokens)} tokens; the most for this model is {most}."
        raise GatewayError(message, param="prediction")
    return tokens
