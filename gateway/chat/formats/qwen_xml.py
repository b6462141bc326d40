"""Qwen3-Coder and Qwen 3.5: a tag for each parameter, with strings written bare."""

import json
from typing import Any

from gateway.chat.cursor import Cursor, Reading
from gateway.chat.formats.base import CallSink, Offered, ToolFormat
from gateway.constraints import budget
from gateway.constraints.builder import ANY_TEXT, GrammarBuilder, literal
from gateway.constraints.references import Schema

_CLOSE = "\n</parameter>\n"
_NULLS = ("null", "None")
_BARE_STRING = {"type": "string"}
_NULLABLE_STRINGS = (
    {"type": ["string", "null"]},
    {"anyOf": [_BARE_STRING, {"type": "null"}]},
    {"anyOf": [{"type": "null"}, _BARE_STRING]},
)


def _resolved(schema: Schema, tool: Offered) -> Schema:
    for _ in budget.each(tool.parameters.definitions):
        if not (
            isinstance(schema, dict) and "$ref" in schema and schema.keys() <= {"$ref", "type"}
        ):
            break
        schema = tool.parameters.target(schema)
    return schema


def _parameters(tool: Offered) -> tuple[dict[str, Any], dict[str, Schema]]:
    root = _resolved(tool.parameters.root, tool)
    root = root if isinstance(root, dict) else {}
    extra = dict.fromkeys(root.get("required", []), root.get("additionalProperties", True))
    listed = root.get("properties", {})
    schemas = listed | {key: value for key, value in extra.items() if key not in listed}
    return root, {key: _resolved(each, tool) for key, each in schemas.items() if each is not False}


def _words(schema: Schema) -> list[str]:
    """The values of a plain enum of strings."""
    is_enum = isinstance(schema, dict) and schema in (
        {"enum": schema.get("enum")},
        {"enum": schema.get("enum")} | _BARE_STRING,
    )
    values = schema["enum"] if is_enum else []
    return (
        values if all(isinstance(each, str) and _CLOSE[:-1] not in each for each in values) else []
    )


def _is_bare(schema: Schema) -> bool:
    """A string with a pattern, a format or a length is written as JSON, which enforces them."""
    return schema == _BARE_STRING or schema in _NULLABLE_STRINGS or bool(_words(schema))


class _QwenXML(ToolFormat):
    def spell_arguments(self, arguments: dict[str, Any]) -> str:
        values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
        return "".join(f"<parameter={key}>\n{value}{_CLOSE}" for key, value in values.items())

    def arguments_rule(self, tool: Offered, builder: GrammarBuilder) -> str:
        root, schemas = _parameters(tool)
        # Tags can say which parameters there are, and nothing about how they go together.
        plain = {"type", "properties", "required", "additionalProperties", "patternProperties"}
        builder.leave_unenforced(frozenset(root.keys() - plain), tool.param, tool.strict)
        needed = set(root.get("required", []))
        required: list[str] = []
        optional: list[str] = []
        for key, schema in schemas.items():
            if words := _words(schema):
                value = f"({' | '.join(literal(word + _CLOSE) for word in words)})"
            elif _is_bare(schema):
                value = builder.rule(f"{ANY_TEXT} {literal(_CLOSE)}", lazy=True)
            else:
                value = f"{builder.json(tool.parameters, schema)} {literal(_CLOSE)}"
            opening = literal(f"<parameter={key}>\n")
            (required if key in needed else optional).append(f"{opening} {value}")
        return builder.any_order(required, optional)

    def read_arguments(self, cursor: Cursor, tool: Offered, sink: CallSink) -> Reading[bool]:
        schemas = _parameters(tool)[1]
        keys, separator = {f"<parameter={key}>\n": key for key in schemas}, ""
        sink.arguments("{")
        while opening := (yield from cursor.take(keys)):
            sink.arguments(f"{separator}{json.dumps(keys[opening], ensure_ascii=False)}: ")
            separator = ", "
            if not (yield from _read_value(cursor, schemas[keys[opening]], sink)):
                return False
        return (yield from _close(cursor, sink))


def _close(cursor: Cursor, sink: CallSink) -> Reading[bool]:
    while not cursor.text.startswith("</") and not cursor.ended:
        yield
    if closed := cursor.text.startswith("</"):
        sink.arguments("}")
    return closed


def _read_value(cursor: Cursor, schema: Schema, sink: CallSink) -> Reading[bool]:
    if not _is_bare(schema):
        return (yield from cursor.until(_CLOSE, sink.arguments))
    if schema in _NULLABLE_STRINGS and (yield from cursor.take(null + _CLOSE for null in _NULLS)):
        sink.arguments("null")
        return True
    sink.arguments('"')
    closed = yield from cursor.until(
        _CLOSE, lambda text: sink.arguments(json.dumps(text, ensure_ascii=False)[1:-1])
    )
    sink.arguments('"' if closed else "")
    return closed


QWEN_XML = _QwenXML(
    opener="<tool_call>",
    first="\n<function=",
    middle=">\n",
    tail="</function>\n</tool_call>",
    between="\n<tool_call>\n<function=",
    markers=("<tool_call>", "</tool_call>"),
)
