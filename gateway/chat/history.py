"""A request's messages in the form that chat templates expect."""

from contextlib import suppress
from typing import Any

from gateway.chat.conversation import Message, ToolCall
from gateway.chat.formats.base import ToolFormat
from gateway.chat.formats.generic import Messages
from gateway.chat.json_text import read_json


def plain(message: Message, form: ToolFormat) -> dict[str, Any]:
    """String content, and no key that has no value."""
    optional = {"name": message.name, "reasoning_content": message.reasoning}
    result: dict[str, Any] = {"role": message.role, "content": message.text}
    result |= {key: value for key, value in optional.items() if value is not None}
    # Some APIs have no ids for calls, and some templates need them.
    if message.role == "tool":
        return result | {"tool_call_id": form.history_id(message.call_id or "call_0")}
    calls = [
        {
            "id": form.history_id(call.id or "call_0"),
            "type": "function",
            "function": _function(call),
        }
        for call in message.calls
    ]
    return {**result, "tool_calls": calls} if calls else result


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


def with_instructions(messages: Messages, instructions: list[str]) -> Messages:
    """At the end of the system message: before the conversation, so that they stay cached."""
    if not instructions:
        return messages
    has_system = messages[0]["role"] == "system"
    own = [messages[0]["content"]] if has_system else []
    return [{"role": "system", "content": "\n\n".join(own + instructions)}, *messages[has_system:]]


def without_system_role(messages: Messages) -> Messages:
    """For a template that refuses or drops it: the text opens the first user message instead."""
    texts = [message["content"] for message in messages if message["role"] == "system"]
    rest = [message for message in messages if message["role"] != "system"]
    if not texts:
        return messages
    if rest and rest[0]["role"] == "user":
        texts.append(rest.pop(0)["content"])
    return [{"role": "user", "content": "\n\n".join(texts)}, *rest]


def one_call_a_turn(messages: Messages) -> Messages:
    """For a template that takes no parallel calls: each call, then its result."""
    ordered: Messages = []
    waiting: dict[str, dict[str, Any]] = {}
    for message in messages:
        calls = message.get("tool_calls", [])
        if message["role"] == "tool" and message["tool_call_id"] in waiting:
            ordered.append(waiting.pop(message["tool_call_id"]))
        if len(calls) > 1:
            waiting = {call["id"]: message | {"tool_calls": [call]} for call in calls}
        else:
            ordered.append(message)
    return ordered
