"""Gemma 4: objects with bare keys, and strings between <|"|> tokens."""

from gateway.chat.formats.base import ToolFormat
from gateway.chat.syntax.notation import Notation
from gateway.chat.syntax.pieces import NAME, SPACE, Call
from gateway.chat.thinking import Thinking

_MEMBERS = Notation(":", "}", quote='<|"|>')

GEMMA4 = ToolFormat(
    name="gemma4",
    call=("<|tool_call>", "call:", Call(NAME, "{", _MEMBERS, "}"), SPACE, "<tool_call|>"),
    between=SPACE,
    thinking=Thinking("<|channel>thought", "<channel|>", ""),
)
