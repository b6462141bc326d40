"""Granite 3: a JSON list after <|tool_call|>. Granite 4 writes as Hermes does."""

from gateway.chat.formats.base import ToolFormat
from gateway.chat.syntax.json_calls import COMMA, json_call
from gateway.chat.syntax.pieces import SPACE, Call, maybe

GRANITE3 = ToolFormat(
    name="granite3",
    opener=("<|tool_call|>", SPACE, "[", SPACE),
    call=Call(json_call()),
    between=COMMA,
    closer=(SPACE, "]"),
    text_opener=maybe(SPACE, "<response>"),
    ending="</response>",
    signs=("<|start_of_role|>available_tools",),
)
