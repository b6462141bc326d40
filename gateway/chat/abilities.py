"""Finds out what a chat template can do by trying it, as its source is no sure guide."""

from collections.abc import Callable
from typing import Any

from gateway.chat.formats.base import ToolFormat
from gateway.chat.formats.hermes import HERMES
from gateway.chat.formats.llama3 import LLAMA3
from gateway.chat.formats.mistral import MISTRAL, MISTRAL_ARGS
from gateway.chat.formats.qwen_xml import QWEN_XML

NATIVE_FORMATS = {
    "hermes": HERMES,
    "qwen_xml": QWEN_XML,
    "llama3": LLAMA3,
    "mistral": MISTRAL,
    "mistral_args": MISTRAL_ARGS,
}

# Takes messages and tools, and gives "" if the template refuses them.
Trial = Callable[[list[dict[str, Any]], list[dict[str, Any]] | None], str]

_QUESTION = {"role": "user", "content": "Is it raining?"}


def has_system_role(trial: Trial) -> bool:
    return "Be frank." in trial([{"role": "system", "content": "Be frank."}, _QUESTION], None)


def native_format(trial: Trial) -> ToolFormat | None:
    """The format in which the template writes a call, if it also shows tools and results."""
    name, arguments = "look_outside", {"side": "north"}
    parameters = {
        "type": "object",
        "properties": {"side": {"type": "string", "description": "Which"}},
    }
    function = {"name": name, "description": "Opens a window.", "parameters": parameters}
    call = {
        "id": "abcde1234",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }
    messages: list[dict[str, Any]] = [
        _QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "Drizzle"},
    ]
    rendered = trial(messages, [{"type": "function", "function": function}])
    if "Opens a window." not in rendered or "Drizzle" not in rendered:
        return None
    formats = NATIVE_FORMATS.values()
    return next((each for each in formats if each.is_written_by(rendered, (name, arguments))), None)
