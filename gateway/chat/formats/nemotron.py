"""Nemotron Nano 2: a JSON list between tags. Nemotron 3 writes as Qwen3-Coder does."""

from gateway.chat.formats.base import ToolFormat
from gateway.chat.syntax.json_calls import COMMA, json_call
from gateway.chat.syntax.pieces import SPACE, Call

NEMOTRON = ToolFormat(
    name="nemotron",
    opener=("<TOOLCALL>", SPACE, "[", SPACE),
    call=Call(json_call()),
    between=COMMA,
    closer=(SPACE, "]", SPACE, "</TOOLCALL>"),
)
