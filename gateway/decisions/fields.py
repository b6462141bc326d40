"""Reads a JSON Schema of booleans and enums as questions."""

import json
from typing import Any

from gateway.constraints.references import References, SchemaError
from gateway.decisions.questions import TRUE_OR_FALSE, Option, Question
from gateway.errors import APIError, quoted
from schemas.decisions import MAX_CHOICES, MAX_NAME, MAX_QUESTIONS

# For one field. It ends a loop of references too.
_MOST_PARTS = 4 * MAX_CHOICES
_MOST_DEPTH = 16
# These could rule a value out, and so cannot be passed over as descriptions can.
_CONDITIONS = frozenset(
    "allOf anyOf oneOf not if dependencies dependentSchemas pattern minLength maxLength "  # noqa: SIM905
    "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf".split()
)
_PLAIN_TYPES = {"boolean": TRUE_OR_FALSE, "null": [Option(None)]}
_TYPE_NAMES = {
    bool: {"boolean"},
    str: {"string"},
    int: {"integer", "number"},
    float: {"number"},
    type(None): {"null"},
}
_ELSEWHERE = "For other schemas, use `response_format` on /v1/chat/completions"

Node = dict[str, Any]


def read_fields(schema: Node) -> tuple[str, list[Question]]:
    """The schema's own description, and a question for each field."""
    references, where = References(schema), "`schema`"
    try:
        root = _Reader(references).resolve(schema)
        _refuse_conditions(root)
        fields = root.get("properties")
        if not isinstance(fields, dict) or not fields:
            raise SchemaError(f"it must be an object with `properties`. {_ELSEWHERE}")
        if len(fields) > MAX_QUESTIONS:
            raise SchemaError(f"it has {len(fields)} fields, and the most is {MAX_QUESTIONS}")
        questions = []
        for name, field in fields.items():
            where = f"The field {quoted(name)} of `schema`"
            questions.append(_Reader(references).question(name, field))
    except SchemaError as error:
        message = f"{where} cannot be decided: {error}."
        raise APIError(message, param="schema", code="invalid_json_schema") from error
    return _description(root), questions


class _Reader:
    def __init__(self, references: References) -> None:
        self._references = references
        self._parts = 0

    def question(self, name: str, field: Any) -> Question:
        node = self.resolve(field)
        options = {json.dumps(each.value): each for each in self._options(node, 0)}
        if not 0 < len(options) <= MAX_CHOICES:
            raise SchemaError(f"it has {len(options)} values, and may have 1 to {MAX_CHOICES}")
        if max(len(name), *(len(str(each.value)) for each in options.values())) > MAX_NAME:
            raise SchemaError(f"a name or a value can have at most {MAX_NAME} characters")
        text, param = _description(node), f"schema.properties.{name[:60]}"
        if list(options) == ["true", "false"]:
            return Question("predicate", name, text, list(options.values()), param)
        return Question("choice", name, text, list(options.values()), param)

    def resolve(self, node: Any) -> Node:
        """With references and a lone `allOf` folded in. The outer description wins."""
        outer: Node = {}
        while True:
            self._parts += 1
            if self._parts > _MOST_PARTS:
                raise SchemaError(f"it refers to itself, or has over {_MOST_PARTS} parts")
            if not isinstance(node, dict):
                raise SchemaError(f"it is not a boolean or an enum. {_ELSEWHERE}")
            if "$ref" in node:
                link, inner = "$ref", self._references.target(node)
            elif isinstance(node.get("allOf"), list) and len(node["allOf"]) == 1:
                link, inner = "allOf", node["allOf"][0]
            else:
                return node | outer
            outer, node = {k: v for k, v in node.items() if k != link} | outer, inner

    def _options(self, node: Node, depth: int) -> list[Option]:
        union = next((key for key in ("anyOf", "oneOf") if isinstance(node.get(key), list)), "")
        _refuse_conditions(node, but=union)
        types = node.get("type", [])
        types = list(map(str, types if isinstance(types, list) else [types]))
        if "const" in node:
            options = [Option(node["const"], _description(node) if depth else "")]
        elif isinstance(node.get("enum"), list):
            options = [Option(value) for value in node["enum"][: MAX_CHOICES + 1]]
        elif union and depth < _MOST_DEPTH:
            parts = (self._options(self.resolve(part), depth + 1) for part in node[union])
            options = [option for part in parts for option in part]
        elif types and all(each in _PLAIN_TYPES for each in types):
            options = [option for each in dict.fromkeys(types) for option in _PLAIN_TYPES[each]]
        else:
            raise SchemaError(f"it is not a boolean or an enum. {_ELSEWHERE}")
        if len(options) > MAX_CHOICES:
            raise SchemaError(f"it has over {MAX_CHOICES} values")
        if any(type(each.value) not in _TYPE_NAMES for each in options):
            raise SchemaError(f"its values must not be arrays or objects. {_ELSEWHERE}")
        return [each for each in options if not types or _TYPE_NAMES[type(each.value)] & {*types}]


def _refuse_conditions(node: Node, but: str = "") -> None:
    for keyword in sorted(_CONDITIONS.intersection(node) - {but}):
        raise SchemaError(f"`{keyword}` is not supported here. {_ELSEWHERE}")


def _description(node: Node) -> str:
    return text if isinstance(text := node.get("description"), str) else ""
