"""Chooses the syntax in which a model thinks and calls tools."""

from dataclasses import dataclass
from typing import Any

from backends.base import Vocabulary
from gateway.chat.abilities import QUESTION, Trial
from gateway.chat.formats.base import ToolFormat
from gateway.chat.formats.generic import GENERIC
from gateway.chat.formats.hermes import HERMES
from gateway.chat.formats.llama3 import LLAMA3
from gateway.chat.formats.mistral import MISTRAL, MISTRAL_ARGS
from gateway.chat.formats.qwen_xml import QWEN_XML
from gateway.chat.thinking import Thinking, thinking_of

NATIVE_FORMATS = {
    "hermes": HERMES,
    "qwen_xml": QWEN_XML,
    "llama3": LLAMA3,
    "mistral": MISTRAL,
    "mistral_args": MISTRAL_ARGS,
}


@dataclass(frozen=True)
class ReplyFormat:
    # False if the template knows no tools, so that calls and results are written as plain text.
    is_native: bool
    tool_format: ToolFormat
    thinking: Thinking
    # The control tokens that a reply has to show for us to read it.
    markers: tuple[str, ...]


def choose_format(source: str, vocabulary: Vocabulary, setting: str, trial: Trial) -> ReplyFormat:
    native = native_format(trial) if setting == "auto" else NATIVE_FORMATS.get(setting)
    form, thinking = native or GENERIC, thinking_of(source)
    wanted = (*form.markers, thinking.opener, thinking.closer)
    markers = tuple(each for each in wanted if each in vocabulary.control_tokens)
    return ReplyFormat(native is not None, form, thinking, markers)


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
        QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "Drizzle"},
    ]
    rendered = trial(messages, [{"type": "function", "function": function}])
    if "Opens a window." not in rendered or "Drizzle" not in rendered:
        return None
    formats = NATIVE_FORMATS.values()
    return next((each for each in formats if each.is_written_by(rendered, (name, arguments))), None)
