"""Llama 3 calls with a JSON object, and Llama 4 with a list of calls as in Python."""

from gateway.chat.custom_tools import INPUT
from gateway.chat.formats.base import ToolFormat
from gateway.chat.syntax.grammar import CallBesideJSON
from gateway.chat.syntax.json_calls import COMMA, JSON, member
from gateway.chat.syntax.lark import LarkWriter
from gateway.chat.syntax.notation import PYTHON
from gateway.chat.syntax.pieces import NAME, SPACE, Call, Either, loose, maybe
from gateway.chat.syntax.signature import Signature
from gateway.constraints.builder import literal


class _BareCall(CallBesideJSON):
    def as_json(self, tool: Signature, writer: LarkWriter) -> str:
        if tool.text:
            name = ("{", '"name"', ": ", f'"{tool.name}"', ", ", '"parameters"', ": ")
            head = " ".join(map(literal, (*name, "{", f'"{INPUT}"', ": ")))
            return f'{head} {tool.text.quoted} "}}" "}}"'
        properties = {"name": {"const": tool.name}, "parameters": tool.parameters.root}
        whole = {"type": "object", "properties": properties, "required": list(properties)}
        return writer.json(tool, whole | {"additionalProperties": False})


_OBJECT = (
    ("{", SPACE, maybe(member("type", '"function"'), COMMA), member("name", '"', NAME, '"')),
    (COMMA, '"', Either("parameters", "arguments"), loose('": '), JSON, SPACE, "}"),
)

LLAMA3 = ToolFormat(
    name="llama3",
    opener=("<|python_tag|>", SPACE),
    call=Call(_OBJECT),
    bare_call=_BareCall(_OBJECT),
    between=None,
    text_follows=False,
)

LLAMA4 = ToolFormat(
    name="llama4",
    opener=("<|python_start|>", SPACE, "["),
    call=Call(NAME, "(", PYTHON, ")"),
    bare_call=Call("[", NAME, "(", PYTHON, ")"),
    between=COMMA,
    closer=(SPACE, "]", maybe("<|python_end|>")),
    text_follows=False,
    signs=("<|header_start|>",),
)
