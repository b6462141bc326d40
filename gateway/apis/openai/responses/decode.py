"""From a request for a response, and the items that it follows, to a conversation."""

from gateway.apis.openai.chat.decode import decode_thinking
from gateway.apis.openai.responses.items import unseal
from gateway.apis.openai.responses.tools import Toolset, decode_call, describe
from gateway.apis.sampling import decode_settings
from gateway.chat.conversation import (
    Conversation,
    Image,
    Message,
    Part,
    Reasoning,
    Text,
    ToolCall,
    joined,
)
from gateway.constraints import budget
from gateway.constraints.answer import ANY_OBJECT, OutputFormat
from gateway.errors import GatewayError, quoted, validated
from schemas.openai.response_items import (
    Call,
    CompactionItem,
    InputImage,
    Item,
    MessageItem,
    Output,
    ReasoningItem,
    SearchOutputItem,
    ToolOutput,
)
from schemas.openai.responses import LOGPROBS, FurtherFields, ResponseRequest, TextFormat

# For errors: the core's names, and ours.
NAMES = {"messages": "input", "max_tokens": "max_output_tokens"}
_SUMMARY = "The conversation so far was replaced with this summary of it. Go on from there."


def decode_response(body: ResponseRequest, items: list[Item], toolset: Toolset) -> Conversation:
    if not (messages := _messages(body, items)):
        message = "`input`: Field required."
        raise GatewayError(message, param="input", code="missing_required_parameter")
    own = body.model_dump(include={"temperature", "top_p", "stream", "reasoning"})
    own |= {"max_tokens": body.max_output_tokens, "n": 1, "stop_token_ids": None}
    further = validated(FurtherFields, (body.model_extra or {}) | own)
    wants_logprobs = LOGPROBS in body.include or body.top_logprobs
    return Conversation(
        messages=messages,
        tools=toolset.tools,
        tool_choice=toolset.choice(body),
        output=_output(body.text.format),
        reasoning_effort=body.reasoning.effort,
        thinking=decode_thinking(further),
        template_options=further.chat_template_kwargs,
        settings=decode_settings(further, body.top_logprobs if wants_logprobs else None),
        truncate=body.truncation == "auto",
    )


def _output(form: TextFormat) -> OutputFormat | None:
    if form.type != "json_schema":
        return None if form.type == "text" else OutputFormat("json", ANY_OBJECT, "text.format")
    about = form.name or "", form.description or "", bool(form.strict)
    return OutputFormat("json", form.schema_, "text.format", *about)


def _messages(body: ResponseRequest, items: list[Item]) -> list[Message]:
    messages = [Message("system", [Text(body.instructions)])] if body.instructions else []
    calls = set()
    sent = [at for at, item in enumerate(body.input) if item.type != "compaction_trigger"]
    for item, position in zip(
        budget.each(items), [None] * (len(items) - len(sent)) + [*sent], strict=True
    ):
        if isinstance(item, Output):
            if item.call_id not in calls:
                message = f"`input` has an output for {quoted(item.call_id)}, but no such call."
                raise GatewayError(message, param="input")
            output = describe(item.tools) if isinstance(item, SearchOutputItem) else item.output
            parts = _parts(output, position, "output", "\n")
            messages.append(Message("tool", parts, call_id=item.call_id))
        elif isinstance(item, Call):
            calls.add(item.call_id)
            _add_to_turn(messages, decode_call(item))
        elif isinstance(item, CompactionItem):
            summary = unseal(item.encrypted_content)
            messages.append(Message("user", [Text(f"{_SUMMARY}\n\n{summary}")]))
        elif isinstance(item, MessageItem):
            _add_message(messages, item.role, _parts(item.content, position, "content"))
        elif isinstance(item, ReasoningItem) and any(part.text for part in item.content):
            _add_to_turn(messages, Reasoning("".join(part.text for part in item.content)))
    return messages


def _parts(content: ToolOutput, position: int | None, field: str, between: str = "") -> list[Part]:
    """`position` is the item's in `input`, or None for one of an earlier response."""
    if isinstance(content, str):
        return [Text(content)]

    def image(at: int, part: InputImage) -> Image:
        param = "previous_response_id" if position is None else f"input[{position}].{field}[{at}]"
        return Image(param, part.image_url or "", part.file_id or "", part.detail)

    pieces = (image(at, p) if isinstance(p, InputImage) else p.text for at, p in enumerate(content))
    return [*joined(pieces, between)] or [Text("")]


def _add_message(messages: list[Message], role: str, parts: list[Part]) -> None:
    if role == "assistant":
        _add_to_turn(messages, parts[0])
        messages[-1].parts += parts[1:]
    elif role != "user" and len(messages) == 1 and messages[0].role == "system":
        # Many templates take only one system message.
        messages[0].parts += [Text("\n\n"), *parts]
    else:
        messages.append(Message("user" if role == "user" else "system", parts))


def _add_to_turn(messages: list[Message], part: Part) -> None:
    """One thought, one text and any calls that follow each other are one assistant message."""
    parts = messages[-1].parts if messages and messages[-1].role == "assistant" else None
    if parts is None or (not isinstance(part, ToolCall) and type(part) in map(type, parts)):
        messages.append(Message("assistant", [part]))
    else:
        parts.append(part)
