"""A tool's schema as a syntax for arguments needs it: for each value, the types it may have."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gateway.constraints import budget
from gateway.constraints.builder import GrammarBuilder
from gateway.constraints.enforceable import Enforceable
from gateway.constraints.input_rules import InputRules
from gateway.constraints.references import Schema

# A schema with one `type`, and no references or combinations at its top.
Branch = dict[str, Any]

_NUMERIC = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# For each type, the keywords that a grammar for any syntax can enforce, and then the others.
_KEYWORDS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "string": (("minLength", "maxLength"), ("pattern", "format")),
    "number": (_NUMERIC, ()),
    "integer": (_NUMERIC, ()),
    "boolean": ((), ()),
    "null": ((), ()),
    "array": (("items", "minItems", "maxItems"), ("prefixItems",)),
    "object": (
        ("properties", "required", "additionalProperties"),
        ("patternProperties", "minProperties", "maxProperties"),
    ),
}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
_MOST_PAIRS, _MOST_DEPTH = 4096, 32


def type_of(value: Any) -> str:
    return "null" if value is None else _TYPES.get(type(value), "object")


def beyond(branches: list[Branch]) -> frozenset[str]:
    """The keywords that only a grammar for JSON can enforce."""
    return frozenset(
        keyword
        for branch in branches
        for keyword in branch
        if keyword not in ("type", "enum", *_KEYWORDS[branch["type"]][0])
    )


def members(branch: Branch) -> tuple[dict[str, Schema], Schema]:
    """The schemas of the members that an object lists, and of any other."""
    other = branch.get("additionalProperties", True) if "patternProperties" not in branch else True
    return dict.fromkeys(branch.get("required", []), other) | branch.get("properties", {}), other


@dataclass(eq=False)
class Signature:
    """A tool that the model may call in this reply."""

    name: str
    parameters: Enforceable
    # The field of the request that it came in, for errors.
    param: str
    strict: bool
    # For a custom tool with a grammar, what its one argument is held to.
    text: InputRules | None = None
    # What the grammar has worked out, within the request's budget, is kept for the parser.
    _known: dict[int, tuple[Schema, list[Branch]]] = field(default_factory=dict, repr=False)

    @cached_property
    def root(self) -> Branch:
        """The arguments. If they have several forms, one that allows them all."""
        forms = self.branches(self.parameters.root)
        return forms[0] if len(forms) == 1 else _widest(forms)

    def leave_unenforced(self, keywords: frozenset[str], builder: GrammarBuilder) -> None:
        builder.leave_unenforced(keywords, self.param, self.strict)

    def branches(self, schema: Schema, depth: int = 0) -> list[Branch]:
        if id(schema) not in self._known:
            budget.check()
            # A reference to itself, with no object or array between, adds nothing.
            self._known[id(schema)] = schema, []
            self._known[id(schema)] = schema, self._work_out(schema, depth + 1)
        return self._known[id(schema)][1]

    def _work_out(self, schema: Schema, depth: int) -> list[Branch]:
        if not isinstance(schema, dict):
            return _by_type({}) if schema else []
        if depth > _MOST_DEPTH:
            return [branch | {"$ref": None} for branch in _by_type(schema)]
        parts = [[each] for each in schema.get("allOf", [])]
        parts += [schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema]
        if "$ref" in schema:
            parts.append([self.parameters.target(schema)])
        result = _by_type(schema)
        for options in parts:
            others = [branch for each in options for branch in self.branches(each, depth)]
            keyword = "anyOf" if len(options) > 1 else "allOf"
            if len(result) * len(others) > _MOST_PAIRS:
                result = [branch | {keyword: None} for branch in result]
            else:
                result = [m for a in result for b in others if (m := _both(a, b, keyword))]
        return result


Tools = Mapping[str, Signature]


def _by_type(schema: dict[str, Any]) -> list[Branch]:
    kinds = schema.get("type", [kind for kind in _KEYWORDS if kind != "integer"])
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    result = []
    for kind in filter(_KEYWORDS.__contains__, [kinds] if isinstance(kinds, str) else kinds):
        own = {key: schema[key] for keys in _KEYWORDS[kind] for key in keys if key in schema}
        if values is not None:
            fitting = (kind, "integer" if kind == "number" else kind)
            own["enum"] = [value for value in values if type_of(value) in fitting]
        if own.get("enum") != []:
            result.append(own | {"type": kind})
    return result


def _both(one: Branch, other: Branch, keyword: str) -> Branch | None:
    """Unless one of them is only a type, the result is not exact, and is marked with `keyword`."""
    kinds = {one["type"], other["type"]}
    if len(kinds) > 1 and kinds != {"number", "integer"}:
        return None
    result = one | other | {"type": min(kinds)}
    clashes = {key for key in one.keys() & other.keys() if one[key] != other[key]}
    if "required" in clashes:
        result["required"] = list(dict.fromkeys(one["required"] + other["required"]))
    if "properties" in clashes:
        result["properties"] = other["properties"] | one["properties"]
    return result | {keyword: None} if len(one) > 1 < len(other) else result


def _widest(forms: list[Branch]) -> Branch:
    options: dict[str, list[Schema]] = {}
    for form in budget.each(forms):
        for key, schema in members(form)[0].items():
            options.setdefault(key, []).append(schema)
    return {
        "type": "object",
        "properties": {key: {"anyOf": schemas} for key, schemas in options.items()},
        "required": [key for key in options if all(key in f.get("required", []) for f in forms)],
        "additionalProperties": any(members(form)[1] is not False for form in forms),
        "anyOf": None,
    }
