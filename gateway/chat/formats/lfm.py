"""LFM2 and 2.5: a list of calls as in Python, between tokens."""

from gateway.chat.formats.base import ToolFormat
from gateway.chat.syntax.json_calls import COMMA
from gateway.chat.syntax.notation import PYTHON
from gateway.chat.syntax.pieces import NAME, SPACE, Call

LFM2 = ToolFormat(
    name="lfm2",
    opener=("<|tool_call_start|>", SPACE, "[", SPACE),
    call=Call(NAME, "(", PYTHON, ")"),
    between=COMMA,
    closer=(SPACE, "]", SPACE, "<|tool_call_end|>"),
    signs=("<|im_start|>system\nList of tools: ",),
)
