"""Makes up for a template that knows its family's syntax only in part.

DeepSeek V3.1's writes past calls and lists no tools. SmolLM3's lists tools and drops past calls.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from gateway.chat.conversation import Message, Text, ToolCall
from gateway.chat.formats.registry import ReplyFormat
from gateway.chat.json_text import read_json
from gateway.constraints import budget


def describe_tools(reply: ReplyFormat, tools: list[dict[str, Any]]) -> str | None:
    if not tools or not reply.is_native or reply.shows_tools:
        return None
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = reply.tool_format.spell([("FUNCTION_NAME", {"ARGUMENT_NAME": "VALUE"})])
    return f"You can call these functions:\n{listed}\n\nTo call one, write:\n{example}"


def with_calls_spelled(reply: ReplyFormat, messages: Sequence[Message]) -> Sequence[Message]:
    if not reply.is_native or reply.writes_calls:
        return messages
    return [_spelled(reply, each) if each.calls else each for each in budget.each(messages)]


def _spelled(reply: ReplyFormat, message: Message) -> Message:
    calls = reply.tool_format.spell([(call.name, _arguments(call)) for call in message.calls])
    others = [part for part in message.parts if not isinstance(part, ToolCall)]
    return replace(message, parts=[*others, Text(f"\n{calls}" if message.text else calls)])


def _arguments(call: ToolCall) -> dict[str, Any]:
    arguments = call.arguments
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = read_json(arguments.strip().encode() or b"{}")
    return arguments if isinstance(arguments, dict) else {"invalid_arguments": call.arguments}
