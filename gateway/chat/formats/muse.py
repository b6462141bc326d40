"""Muse: each message is addressed, to the model itself, to the user or to a tool."""

from gateway.chat.formats.base import ToolFormat
from gateway.chat.syntax.pieces import KEY, MAY_END, NAME, Call, Either
from gateway.chat.syntax.tagged import Tagged
from gateway.chat.thinking import Thinking

_PARAMETERS = Tagged(('\n<atem:parameter name="', KEY, '">'), "</atem:parameter>")

MUSE = ToolFormat(
    name="muse",
    call=(
        " to=",
        Call(
            NAME, '<|message|><atem:function_calls>\n<atem:invoke name="', NAME, '">', _PARAMETERS
        ),
        "\n</atem:invoke>\n</atem:function_calls>",
    ),
    between="<|eom|><|start|>assistant",
    closer=(MAY_END, "<|eom|>"),
    thinking=Thinking(" to=self<|message|>", "<|eom|>", "<|start|>assistant to=user<|message|>"),
    text_opener=(Either(" to=user", " to=commentary", ()), "<|message|>"),
    text_closer="<|eom|>",
    separator="<|start|>assistant",
    signs=("to=self", "<|start|>assistant"),
)
