"""Arguments that are a JSON object, and calls that are one."""

import json
from typing import Any

from gateway.chat.cursor import Cursor, Reading, Sink
from gateway.chat.syntax.lark import LarkWriter
from gateway.chat.syntax.pieces import NAME, SPACE, Arguments, Pattern, loose
from gateway.chat.syntax.signature import Signature
from gateway.chat.syntax.values import ValueRules


class _JSON(Arguments):
    def spell(self, arguments: dict[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def rule(self, tool: Signature, writer: LarkWriter) -> str:
        if tool.strict:
            return writer.once((self, tool.name), lambda: writer.builder.json(tool.parameters))
        return ValueRules(tool, writer).value(tool.parameters.root)

    def read(self, cursor: Cursor, tool: Signature, sink: Sink) -> Reading[bool]:
        return cursor.json_object(sink)


class _Nothing(Arguments):
    def spell(self, arguments: dict[str, Any]) -> str:
        return ""

    def rule(self, tool: Signature, writer: LarkWriter) -> str | None:
        return None if tool.root.get("required") else ""

    def read(self, cursor: Cursor, tool: Signature, sink: Sink) -> Reading[bool]:
        sink("{}")
        yield from ()
        return True


JSON = _JSON()
NO_ARGUMENTS = _Nothing()
COMMA = (SPACE, loose(", "))


def member(key: str, *value: Pattern) -> Pattern:
    return loose(f'"{key}": '), value


def json_object(*parts: Pattern) -> Pattern:
    return "{", SPACE, parts, SPACE, "}"


def json_call(name: str = "name", arguments: str = "arguments") -> Pattern:
    """{"name": "…", "arguments": {…}}"""
    return json_object(member(name, '"', NAME, '"'), COMMA, member(arguments, JSON))
