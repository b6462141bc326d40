"""Kimi K2 puts JSON between tokens. K3 makes every part of a reply an element."""

from gateway.chat.formats.base import ToolFormat
from gateway.chat.syntax.json_calls import JSON
from gateway.chat.syntax.pieces import KEY, NAME, NUMBER, SPACE, TYPE, Call, Either
from gateway.chat.syntax.tagged import Tagged
from gateway.chat.thinking import Thinking

KIMI_K2 = ToolFormat(
    name="kimi_k2",
    opener=("<|tool_calls_section_begin|>", SPACE),
    call=(
        ("<|tool_call_begin|>", SPACE, Either("functions.", ())),
        Call(NAME, ":", NUMBER, SPACE, "<|tool_call_argument_begin|>", SPACE, JSON),
        (SPACE, "<|tool_call_end|>"),
    ),
    between=SPACE,
    closer=(SPACE, "<|tool_calls_section_end|>"),
    signs=("<|im_system|>tool_declare",),
)

_ARGUMENTS = Tagged(
    ('<|open|>argument key="', KEY, '" type="', TYPE, '"<|sep|>'),
    "<|close|>argument<|sep|>",
    types={kind: kind for kind in ("string", "number", "boolean", "null", "array", "object")}
    | {"integer": "number"},
    key_escapes=(("&", "&amp;"), ('"', "&quot;")),
)

KIMI_K3 = ToolFormat(
    name="kimi_k3",
    opener="<|open|>tools<|sep|>",
    call=(
        '<|open|>call tool="',
        Call(NAME, '" index="', NUMBER, '"<|sep|>', _ARGUMENTS),
        "<|close|>call<|sep|>",
    ),
    between=(),
    closer="<|close|>tools<|sep|>",
    text_follows=False,
    thinking=Thinking("<|open|>think<|sep|>", "<|close|>think<|sep|>", "<|open|>response<|sep|>"),
    text_opener="<|open|>response<|sep|>",
    text_closer="<|close|>response<|sep|>",
    ending="<|close|>message<|sep|>",
)
