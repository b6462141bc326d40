"""A decision's input as text."""

import json
from typing import NamedTuple

from gateway.errors import GatewayError, quoted
from schemas.decision_input import Item, text_of


class Evidence(NamedTuple):
    # What the caller says beside the questions.
    guidance: list[str]
    text: str


def read_evidence(items: list[Item]) -> Evidence:
    """A conversation becomes a transcript: the model is to judge it, not to take part in it."""
    is_guidance = [
        item.type == "message" and item.role in ("system", "developer") for item in items
    ]
    guidance = [text_of(item.content) for item, its in zip(items, is_guidance, strict=True) if its]
    rest = [item for item, its in zip(items, is_guidance, strict=True) if not its]
    if all(item.type == "message" and item.role == "user" for item in rest):
        return Evidence(guidance, "\n\n".join(text_of(item.content) for item in rest))
    tools = {item.call_id: item.name for item in rest if item.type.endswith("_call")}
    # As JSON, so that no text can pass for another speaker's line.
    lines = (json.dumps(_line(item, tools), ensure_ascii=False) for item in rest)
    return Evidence(guidance, "\n".join(lines))


def _line(item: Item, tools: dict[str, str]) -> dict[str, str]:
    if item.type == "message":
        return {str(item.role): text_of(item.content)}
    if item.type.endswith("_call"):
        return {"call": item.name, "with": item.arguments + item.input}
    if item.call_id not in tools:
        message = f"`input` has an output for the call {quoted(item.call_id)}, but not the call."
        raise GatewayError(message, param="input")
    return {"result of": tools[item.call_id], "is": text_of(item.output)}
