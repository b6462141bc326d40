"""Rules for JSON whose objects may have their keys in any order.

llguidance's own JSON keeps the schema's order. So objects, and the arrays and unions that hold
them, are written out as rules here, and every other value is still left to llguidance. The rules
use the same lexemes as its own, since its lexer cannot go back to try another split.
"""

import json
from itertools import product
from math import prod
from typing import TYPE_CHECKING, Any

from gateway.constraints import budget
from gateway.constraints.enforceable import (
    COMBINING,
    ITEM_SEPARATOR,
    KEY_SEPARATOR,
    Enforceable,
    name_of,
    values_in,
)
from gateway.constraints.flaws import types_of
from gateway.constraints.lark import literal
from gateway.constraints.references import Schema

if TYPE_CHECKING:
    from gateway.constraints.builder import GrammarBuilder

# Schemas that must all hold, none of which combines others.
Case = list[dict[str, Any]]

# A value with more cases, or with unions nested deeper, keeps the schema's order.
MOST_CASES, _DEEPEST = 256, 16
# So does one with more keys in all its cases. llguidance follows 2,000 ways at once, two for a key.
MOST_KEYS = 600
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_ARRAY_KEYWORDS = {"type", "items", "minItems", "maxItems"}
_LARGEST_REPEAT = 2**31 - 1
# With no \u or \/, a key has one spelling, and so cannot pass for a different one.
_ANY_KEY = r'/"([^"\\\x00-\x1F\x7F]|\\["\\bfnrt])*"/'
_COMMA, _COLON = literal(ITEM_SEPARATOR), literal(KEY_SEPARATOR)


class _TooManyCasesError(Exception):
    pass


class UnorderedJson:
    def __init__(self, schema: Enforceable, builder: "GrammarBuilder") -> None:
        self._schema, self._builder = schema, builder
        self._names: dict[tuple[int | str, ...], str] = {}
        self._pending: list[tuple[str, list[Schema]]] = []

    def rule(self, node: Schema) -> str:
        start = self._value([node])
        while self._pending:
            name, nodes = self._pending.pop()
            self._builder.define(name, self._body(nodes))
        return start

    def _value(self, nodes: list[Schema]) -> str:
        """A value that fits all of `nodes`. Its rule is written later, as it may contain itself."""
        if not any(map(_may_hold_keys, nodes)):
            return self._leaf(_all_of(nodes))
        key = tuple(name_of(each) if _is_reference(each) else id(each) for each in nodes)
        if key not in self._names:
            self._names[key] = self._builder.declare()
            self._pending.append((self._names[key], nodes))
        return self._names[key]

    def _leaf(self, node: Schema) -> str:
        return self._builder.ordered_json(self._schema, node)

    def _body(self, nodes: list[Schema]) -> str:
        try:
            cases = self._cases({"allOf": nodes}, _DEEPEST)
        except _TooManyCasesError:
            cases = []
        if sum(len(part.get("properties", ())) for case in cases for part in case) > MOST_KEYS:
            cases = []
        options, others = [], []
        for case in budget.each(cases):
            types = set.intersection(*map(types_of, [{}, *case]))
            keywords = {keyword for part in case for keyword in part}
            if "object" in types and keywords - {"type"} and keywords <= _OBJECT_KEYWORDS:
                options.append(self._object(case))
                types.remove("object")
            elif "array" in types and "items" in keywords and keywords <= _ARRAY_KEYWORDS:
                options.append(self._array(case))
                types.remove("array")
            if types:
                others.append({"allOf": [*case, {"type": sorted(types)}]})
        if not any(options):
            return self._leaf(_all_of(nodes))
        if others and self._compiles({"anyOf": others}):
            options.append(self._leaf({"anyOf": others}))
        return " | ".join(filter(None, options))

    def _cases(self, node: Schema, depth: int) -> list[Case]:
        budget.check()
        if isinstance(node, bool):
            return [[]] * node
        if not depth or "oneOf" in node:
            raise _TooManyCasesError
        own = {key: value for key, value in node.items() if key not in COMBINING}
        parts = [*node.get("allOf", ()), *([self._schema.target(node)] if "$ref" in node else ())]
        factors = [[[own] if own else []], *(self._cases(each, depth - 1) for each in parts)]
        if "anyOf" in node:
            factors.append([c for each in node["anyOf"] for c in self._cases(each, depth - 1)])
        if prod(map(len, factors)) > MOST_CASES:
            raise _TooManyCasesError
        return [[part for case in chosen for part in case] for chosen in product(*factors)]

    def _object(self, case: Case) -> str | None:
        """None if no object fits."""
        needed = dict.fromkeys(key for part in case for key in part.get("required", ()))
        keys = dict.fromkeys(key for part in case for key in part.get("properties", ())) | needed
        required: list[str] = []
        optional: list[str] = []
        for key in budget.each(keys):
            if value := self._member([_schema_of(key, part) for part in case]):
                (required if key in needed else optional).append(f"{_key(key)} {_COLON} {value}")
            elif key in needed:
                return None
        other = ""
        if value := self._member([_schema_of(None, part) for part in case]):
            unlisted = f" & ~({' | '.join(map(_key, keys))})" if keys else ""
            other = f"{self._builder.terminal(_ANY_KEY + unlisted)} {_COLON} {value}"
        return f'"{{" {self._builder.any_order(required, optional, _COMMA, other)} "}}"'

    def _array(self, case: Case) -> str | None:
        least = max(part.get("minItems", 0) for part in case)
        most = min(_LARGEST_REPEAT, *(part.get("maxItems", _LARGEST_REPEAT) for part in case))
        item = self._member([part.get("items", True) for part in case])
        if not item or most < max(1, least):
            return None if least else '"[" "]"'
        limit = "" if most == _LARGEST_REPEAT else most - 1
        more = f"({_COMMA} {item}){{{max(0, least - 1)},{limit}}}" if most > 1 else ""
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _member(self, nodes: list[Schema]) -> str | None:
        """None if no value fits all of `nodes`."""
        nodes = [each for each in nodes if each is not True and each != {}] or [True]
        if False in nodes or (len(nodes) > 1 and not self._compiles(_all_of(nodes))):
            return None
        return self._value(nodes)

    def _compiles(self, node: Schema) -> bool:
        return not self._builder.trials.error_in_schema(self._schema.document(node))


def _all_of(nodes: list[Schema]) -> Schema:
    return nodes[0] if len(nodes) == 1 else {"allOf": nodes}


def _is_reference(node: Schema) -> bool:
    return isinstance(node, dict) and node.keys() == {"$ref"}


def _may_hold_keys(node: Schema) -> bool:
    if not isinstance(node, dict):
        return False
    parts = [*values_in(node), *node.get("allOf", ()), *node.get("anyOf", ())]
    return "properties" in node or "$ref" in node or any(map(_may_hold_keys, parts))


def _schema_of(key: str | None, part: dict[str, Any]) -> Schema:
    return part.get("properties", {}).get(key, part.get("additionalProperties", True))


def _key(name: str) -> str:
    return literal(json.dumps(name, ensure_ascii=False))
