"""A request's messages as the dictionaries that chat templates read."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from gateway.chat.conversation import Message, ToolCall
from gateway.chat.formats.generic import Messages
from gateway.chat.json_text import read_json
from gateway.constraints import budget


def plain(messages: Sequence[Message], history_id: Callable[[str], str]) -> Messages:
    """String content, no key that has no value, and an id for each call and result."""
    result: Messages = []
    # The latest calls that have no result yet, by their ids.
    waiting: dict[str, ToolCall] = {}
    for position, message in enumerate(budget.each(messages)):
        optional = {"name": message.name, "reasoning_content": message.reasoning}
        fields: dict[str, Any] = {"role": message.role, "content": message.text}
        fields |= {key: value for key, value in optional.items() if value is not None}
        if message.role == "tool":
            call_id = _answered(message, waiting) or message.call_id or f"call_{position}"
            waiting.pop(call_id, None)
            fields["tool_call_id"] = history_id(call_id)
        elif message.role == "assistant" and message.calls:
            waiting = _by_id(message.calls, position)
            fields["tool_calls"] = [
                {"id": history_id(call_id), "type": "function", "function": _function(call)}
                for call_id, call in budget.each(waiting.items())
            ]
        result.append(fields)
    return result


def _by_id(calls: list[ToolCall], position: int) -> dict[str, ToolCall]:
    """Some APIs have no ids for calls, and some clients give all calls the same one."""
    named: dict[str, ToolCall] = {}
    for index, call in enumerate(budget.each(calls)):
        named[call.id if call.id and call.id not in named else f"call_{position}_{index}"] = call
    return named


def _answered(result: Message, waiting: dict[str, ToolCall]) -> str | None:
    """Without an id to go by, it is the first call of that name, or else the first."""
    if result.call_id in waiting:
        return result.call_id
    first = None
    for call_id, call in budget.each(waiting.items()):
        if not (result.call_id and call.id) or result.call_id == call.id:
            if result.name in (None, call.name):
                return call_id
            first = first or call_id
    return first


def _function(call: ToolCall) -> dict[str, Any]:
    """Templates serialise the arguments themselves, and most fail on anything but an object."""
    arguments = call.arguments
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = read_json(arguments.strip().encode() or b"{}")
    if not isinstance(arguments, dict):
        # Such as the text of a call that a token limit cut short.
        arguments = {"invalid_arguments": call.arguments}
    return {"name": call.name, "arguments": arguments}


def split_thought(text: str, opener: str, closer: str) -> tuple[str, str, str, str] | None:
    """The opener, thought, closer and answer of a reply that a client sent back with its thought.

    The opener is missing if the prompt had it, and the closer if the reply was cut short.
    """
    start = text.find(opener) + len(opener) if opener and text.lstrip().startswith(opener) else 0
    thought, end, answer = text[start:].partition(closer) if closer else (text[start:], "", "")
    # Prose and code mention a closer too, and some families close any turn with theirs.
    stands_alone = thought.endswith("\n") and answer.startswith("\n") and "```" not in thought
    if start or (stands_alone and "think" in closer.lower() and opener not in thought):
        return text[:start], thought, end, answer
    return None


def with_thought_apart(message: dict[str, Any], opener: str, closer: str) -> dict[str, Any]:
    """Chat programs write any model's thought between <think> tags."""
    if message["role"] != "assistant" or message.get("reasoning_content"):
        return message
    text = message["content"]
    split = split_thought(text, opener, closer) or split_thought(text, "<think>", "</think>")
    if not (split and split[2]):
        return message
    return message | {"reasoning_content": split[1].strip("\n"), "content": split[3].lstrip("\n")}
