"""The chat request that a request for a response amounts to."""

from typing import Any

from gateway.errors import APIError, quoted
from schemas.openai.response_items import CallItem, CallOutputItem, Item, MessageItem, ReasoningItem
from schemas.openai.responses import LOGPROBS, ChosenTool, ResponseRequest

# For errors: chat's names, and ours.
NAMES = {"messages": "input", "response_format": "text.format", "max_tokens": "max_output_tokens"}
_PASSED_ON = (
    *("seed", "stop", "top_k", "min_p", "logit_bias", "ignore_eos", "chat_template_kwargs"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)

Message = dict[str, Any]


def chat_fields(body: ResponseRequest, items: list[Item]) -> dict[str, Any]:
    if not (messages := _messages(body.instructions, items)):
        raise APIError("`input`: Field required.", param="input", code="missing_required_parameter")
    fields = {name: value for name, value in (body.model_extra or {}).items() if name in _PASSED_ON}
    fields |= body.model_dump(include={"model", "temperature", "top_p", "stream"})
    fields |= {
        "messages": messages,
        "user": body.end_user or None,
        "max_tokens": body.max_output_tokens,
        "reasoning_effort": body.reasoning.effort,
    }
    if LOGPROBS in body.include or body.top_logprobs:
        fields |= {"logprobs": True, "top_logprobs": body.top_logprobs}
    if (form := body.text.format).type != "text":
        named = form.model_dump(by_alias=True, exclude={"type"})
        schema = {"json_schema": {"name": "reply"} | named} if form.type == "json_schema" else {}
        fields["response_format"] = {"type": form.type} | schema
    if body.tools or body.tool_choice not in ("auto", "none"):
        functions = [tool.model_dump(exclude={"type"}, exclude_none=True) for tool in body.tools]
        fields["tools"] = [{"type": "function", "function": each} for each in functions]
        fields["tool_choice"] = _choice(body.tool_choice)
        fields["parallel_tool_calls"] = body.parallel_tool_calls
    return {name: value for name, value in fields.items() if value is not None}


def _choice(choice: str | ChosenTool) -> Any:
    if isinstance(choice, str):
        return choice
    if choice.type == "function":
        return {"type": "function", "function": {"name": choice.name}}
    subset = {"mode": choice.mode or "auto", "tools": list(map(_choice, choice.tools or []))}
    return {"type": "allowed_tools", "allowed_tools": subset}


def _messages(instructions: str | None, items: list[Item]) -> list[Message]:
    messages: list[Message] = [{"role": "system", "content": instructions}] if instructions else []
    calls = set()
    for item in items:
        if isinstance(item, CallOutputItem):
            if item.call_id not in calls:
                message = f"`input` has an output for {quoted(item.call_id)}, but no such call."
                raise APIError(message, param="input")
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif isinstance(item, CallItem):
            calls.add(item.call_id)
            function = {"name": item.name, "arguments": item.arguments}
            made = _turn(messages).setdefault("tool_calls", [])
            made.append({"id": item.call_id, "type": "function", "function": function})
        else:
            _add_text(messages, item)
    return messages


def _add_text(messages: list[Message], item: MessageItem | ReasoningItem) -> None:
    text = "".join(part.text for part in item.content)
    if isinstance(item, ReasoningItem):
        if text:
            _turn(messages, "reasoning_content")["reasoning_content"] = text
    elif item.role == "assistant":
        _turn(messages, "content")["content"] = text
    elif item.role != "user" and len(messages) == 1 and messages[0]["role"] == "system":
        # Many templates take only one system message.
        messages[0]["content"] += f"\n\n{text}"
    else:
        messages.append({"role": "user" if item.role == "user" else "system", "content": text})


def _turn(messages: list[Message], lacking: str = "") -> Message:
    """Reasoning, text and calls that follow each other are one assistant message."""
    if not messages or messages[-1]["role"] != "assistant" or lacking in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]
