"""Puts words in the place of a tool's images, for a model that cannot see."""

from msgspec.structs import replace

from gateway.chat.conversation import Image, Message, Text, joined
from gateway.constraints import budget

# An agent sends a tool's result with every later turn, so a refusal would end its work.
_UNSEEN = "[The tool returned an image, which this model cannot read.]"


def with_notes(messages: list[Message], note: str = _UNSEEN) -> list[Message]:
    return [_with_note(each, note) for each in budget.each(messages)]


def _with_note(message: Message, note: str) -> Message:
    if message.role != "tool" or not message.images:
        return message
    content = (part for part in message.parts if isinstance(part, Text | Image))
    pieces = (note if isinstance(part, Image) else part.text for part in content)
    return replace(message, parts=[*joined(pieces, "\n")])
