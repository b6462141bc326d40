"""From Ollama's requests to a conversation, or to a text to continue."""

import re

from gateway.apis.ollama.history import unpack
from gateway.apis.sampling import decode_settings
from gateway.chat.conversation import (
    Conversation,
    GenerationSettings,
    Image,
    Message,
    Part,
    Reasoning,
    Text,
    Tool,
    ToolCall,
    joined,
)
from gateway.constraints import budget
from gateway.constraints.answer import ANY_OBJECT, OutputFormat
from gateway.errors import GatewayError, renaming, validated
from gateway.inference.completion import TextRequest
from schemas.ollama.generation import (
    GenerateRequest,
    GenerationRequest,
    OllamaChatRequest,
    PastMessage,
)
from schemas.sampling import GenerationOptions

# For errors: the core's names, and ours.
NAMES = {"max_tokens": "num_predict", "repetition_penalty": "repeat_penalty"}
_BARE_TEMPLATE = re.compile(r"\s*\{\{-?\s*\.Prompt\s*-?\}\}\s*")
_IMAGE_TAG = re.compile(r"(\[img-\d{1,4}\])")
_NO_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


def decode_chat(body: OllamaChatRequest) -> Conversation:
    messages = _messages(body.messages)
    conversation, last = _conversation(body, messages), messages[-1]
    functions = (tool.function for tool in body.tools)
    conversation.tools = [Tool(f.name, f.description, f.parameters, f.strict) for f in functions]
    if last.role == "assistant" and not last.calls:
        conversation.continue_last, conversation.open_reply = True, False
    return conversation


def is_raw(body: GenerateRequest) -> bool:
    return bool(body.raw or body.suffix or body.template)


def decode_question(body: GenerateRequest) -> Conversation:
    earlier_system, turns = unpack(body.context)
    system = body.system or earlier_system
    opening = [Message("system", [Text(system)])] if system else []
    question = Message("user", [*_images(body.images, "images"), Text(body.prompt)])
    return _conversation(body, [*opening, *turns, question])


def decode_raw(body: GenerateRequest) -> TextRequest:
    if body.template and not _BARE_TEMPLATE.fullmatch(body.template):
        advice = "Send the finished prompt with `raw`, or set the model's `chat_template`"
        raise GatewayError(f"`template`: Go templates are not run here. {advice}.")
    if body.images and body.suffix:
        raise GatewayError("`images` do not go with `suffix`.", param="images")
    if body.system or body.context:
        message = "`system` and `context` do not go with `raw`, `suffix` or `template`."
        raise GatewayError(f"{message} Put their text in `prompt`.")
    return TextRequest(
        prompts=[body.prompt],
        parts=_among_text(body.prompt, _images(body.images, "images")) if body.images else [],
        settings=_settings(body),
        output=_output(body),
        suffix=body.suffix,
    )


def _among_text(prompt: str, images: list[Image]) -> list[Part]:
    """A raw prompt's author places an image with its tag. One that has none goes first."""
    unplaced = {f"[img-{at}]": image for at, image in enumerate(images)}
    pieces = [unplaced.pop(piece, piece) for piece in budget.each(_IMAGE_TAG.split(prompt))]
    return [*unplaced.values(), *joined(pieces)]


def _conversation(body: GenerationRequest, messages: list[Message]) -> Conversation:
    think = body.think
    return Conversation(
        messages=messages,
        output=_output(body),
        reasoning_effort="medium" if think is True else "none" if think is False else think,
        settings=_settings(body),
        truncate=body.truncate,
    )


def _messages(given: list[PastMessage]) -> list[Message]:
    messages: list[Message] = []
    is_after_thought = False
    for at, each in enumerate(budget.each(given)):
        if is_after_thought and each.role in ("assistant", "thinking"):
            messages[-1].parts += _message(at, each).parts
        else:
            messages.append(_message(at, each))
        is_after_thought = each.role == "thinking"
    # Chat programs add an empty message for the reply to go into.
    if len(messages) > 1 and messages[-1] == Message("assistant", [Text("")]):
        messages.pop()
    return messages


def _message(position: int, given: PastMessage) -> Message:
    if given.role == "thinking":
        return Message("assistant", [Reasoning(given.content)])
    parts: list[Part] = [Reasoning(given.thinking)] if given.thinking else []
    parts += [*_images(given.images, f"messages[{position}].images"), Text(given.content)]
    for call in budget.each(given.tool_calls):
        parts.append(ToolCall(call.id, call.function.name, call.function.arguments))
    role = "system" if given.role == "developer" else given.role
    return Message(role, parts, given.tool_name, given.tool_call_id)


def _images(given: list[str], param: str) -> list[Image]:
    return [Image.from_base64(f"{param}[{at}]", data) for at, data in enumerate(budget.each(given))]


def _output(body: GenerationRequest) -> OutputFormat | None:
    if body.format is None:
        return None
    return OutputFormat(
        "json", ANY_OBJECT if body.format in ("json", {}) else body.format, "format"
    )


def _settings(body: GenerationRequest) -> GenerationSettings:
    options = body.options
    fields = options.model_dump() | {
        "max_tokens": options.num_predict if options.num_predict > 0 else None,
        "repetition_penalty": options.repeat_penalty,
        "stream": body.stream,
    }
    with renaming(NAMES):
        checked = validated(
            GenerationOptions, fields | _NO_PENALTIES if options.repeat_last_n == 0 else fields
        )
    return decode_settings(checked, body.top_logprobs if body.logprobs else None)
