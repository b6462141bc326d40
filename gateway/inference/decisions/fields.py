"""Reads a JSON Schema of booleans and enums as questions."""

import json
import math
from itertools import chain, islice
from typing import Any

from gateway.constraints.references import References, SchemaError
from gateway.errors import GatewayError, quoted
from gateway.inference.decisions.questions import TRUE_OR_FALSE, Option, Question
from schemas.decisions import MAX_CHOICES, MAX_NAME, MAX_QUESTIONS

# Of names, values and descriptions, counted wherever a reference repeats them.
MAX_CHARACTERS = 2**22
# For one field. It ends a loop of references too.
_MOST_PARTS = 4 * MAX_CHOICES
_MOST_DEPTH = 16
# These could rule a value out, and so cannot be passed over as descriptions can.
_CONDITIONS = [
    *("allOf", "not", "if", "dependencies", "dependentSchemas", "pattern", "minLength"),
    *("maxLength", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
]
# The ways to list a field's values.
_LISTS = ["const", "enum", "anyOf", "oneOf"]
_READ = ["description", "type", "properties", *_LISTS, *_CONDITIONS]
_ELSEWHERE = "For other schemas, use `response_format` on /v1/chat/completions"

Node = dict[str, Any]


def read_fields(schema: Node) -> tuple[str, list[Question]]:
    """The schema's own description, and a question for each field."""
    reader, where = _Reader(schema), "`schema`"
    try:
        root = reader.resolve(schema)
        _refuse(root, [*_CONDITIONS, *_LISTS])
        fields = root.get("properties")
        if not isinstance(fields, dict) or not fields or root.get("type", "object") != "object":
            raise SchemaError(f"it must be an object with `properties`. {_ELSEWHERE}")
        if len(fields) > MAX_QUESTIONS:
            raise SchemaError(f"it has {len(fields)} fields, and the most is {MAX_QUESTIONS}")
        questions = []
        for name, field in fields.items():
            where = f"The field {quoted(name)} of `schema`"
            questions.append(reader.question(name, field))
    except SchemaError as error:
        message = f"{where} cannot be decided: {error}."
        raise GatewayError(message, param="schema", code="invalid_json_schema") from error
    return _description(root), questions


class _Reader:
    def __init__(self, schema: Node) -> None:
        self._references = References(schema)
        self._targets: dict[int, Any] = {}
        self._parts = self._characters = 0

    def question(self, name: str, field: Any) -> Question:
        self._parts = 0
        node = self.resolve(field)
        given, text = self._options(node, 0), _description(node)
        lengths = [len(name), *(len(str(each.value)) for each in given)]
        if max(lengths) > MAX_NAME:
            raise SchemaError(f"a name or a value can have at most {MAX_NAME} characters")
        self._characters += sum(lengths) + len(text) + sum(len(e.description) for e in given)
        if self._characters > MAX_CHARACTERS:
            raise SchemaError(f"with it, the questions have over {MAX_CHARACTERS} characters")
        if not (options := {json.dumps(each.value): each for each in given}):
            raise SchemaError("it allows no value")
        param = f"schema.properties.{name[:60]}"
        if list(options) == ["true", "false"]:
            return Question("predicate", name, text, list(options.values()), param)
        return Question("choice", name, text, list(options.values()), param)

    def resolve(self, node: Any) -> Node:
        """What we read of it, through references and a lone `allOf`. The outer description wins."""
        found: Node = {}
        while True:
            self._parts += 1
            if self._parts > _MOST_PARTS:
                raise SchemaError(f"it refers to itself, or has over {_MOST_PARTS} parts")
            if not isinstance(node, dict):
                raise SchemaError(f"it is not a boolean or an enum. {_ELSEWHERE}")
            own, is_wrapper = {key: node[key] for key in _READ if key in node}, False
            if "$ref" not in node and isinstance(node.get("allOf"), list):
                is_wrapper = len(node["allOf"]) == 1 and bool(own.pop("allOf"))
            clashes = [key for key in found if key != "description"]
            _refuse(own, [key for key in clashes if key != "type" or own.get(key) != found[key]])
            found = own | found
            if "$ref" not in node and not is_wrapper:
                return found
            node = node["allOf"][0] if is_wrapper else self._target(node)

    def _target(self, node: Node) -> Any:
        if id(node) not in self._targets:
            self._targets[id(node)] = self._references.target(node)
        return self._targets[id(node)]

    def _options(self, node: Node, depth: int) -> list[Option]:
        kind, *others = [key for key in _LISTS if key in node] or [""]
        _refuse(node, [*_CONDITIONS, *others])
        types = node.get("type", [])
        types = types[:8] if isinstance(types, list) else [types]
        if kind == "const":
            options = [Option(node[kind], _description(node) if depth else "")]
        elif kind == "enum" and isinstance(node[kind], list):
            options = [Option(value) for value in node[kind][: MAX_CHOICES + 1]]
        elif isinstance(node.get(kind), list) and depth < _MOST_DEPTH:
            parts = (self._options(self.resolve(part), depth + 1) for part in node[kind])
            options = list(islice(chain.from_iterable(parts), MAX_CHOICES + 1))
        elif types and not kind and all(each in ("boolean", "null") for each in types):
            options = [*TRUE_OR_FALSE, Option(None)]
        else:
            raise SchemaError(f"it is not a boolean or an enum. {_ELSEWHERE}")
        if len(options) > MAX_CHOICES:
            raise SchemaError(f"it has over {MAX_CHOICES} values")
        typed = [(each, _types_of(each.value)) for each in options]
        return [each for each, own in typed if not types or any(name in types for name in own)]


def _types_of(value: Any) -> list[str]:
    if value is None or isinstance(value, bool | str):
        return ["null" if value is None else "boolean" if isinstance(value, bool) else "string"]
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return ["number"] if value % 1 else ["number", "integer"]
    raise SchemaError(f"its values must be strings, finite numbers, booleans or null. {_ELSEWHERE}")


def _refuse(node: Node, keywords: list[str]) -> None:
    for keyword in filter(node.__contains__, keywords):
        raise SchemaError(f"`{keyword}` is not supported here. {_ELSEWHERE}")


def _description(node: Node) -> str:
    return text if isinstance(text := node.get("description"), str) else ""
