"""Tools, calls and results as ordinary text, for a template that does not write them itself."""

import json
from collections.abc import Callable
from typing import Any

from gateway.chat.formats.hermes import HERMES

Messages = list[dict[str, Any]]
Spell = Callable[[list[tuple[str, dict[str, Any]]]], str]

GENERIC = HERMES


def describe_tools(tools: list[dict[str, Any]], spell: Spell, *, frames_results: bool) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = spell([("FUNCTION_NAME", {"ARGUMENT_NAME": "VALUE"})])
    results = "\nIts result comes back in <tool_response> tags. Then use the result to answer."
    text = f"You can call these functions:\n{listed}\n\nTo call one, write:\n{example}"
    return text + results * frames_results


def with_calls_as_text(message: dict[str, Any], spell: Spell) -> dict[str, Any]:
    functions = [call["function"] for call in message["tool_calls"]]
    spelled = spell([(each["name"], each["arguments"]) for each in functions])
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], spelled]))}


def result_as_text(content: str, name: str | None) -> str:
    label = json.dumps(name or "unknown", ensure_ascii=False)
    return f"<tool_response name={label}>\n{content}\n</tool_response>"
