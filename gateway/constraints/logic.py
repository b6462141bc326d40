"""Just enough reasoning about schemas to turn `oneOf`, `not` and `if` into `anyOf`.

Both answers err on the safe side: two schemas may be disjoint without our seeing it, and a
negation may leave valid values out, but it never lets an invalid one in.
"""

from dataclasses import dataclass, field
from typing import Any

from gateway.constraints import budget
from gateway.constraints.references import References, Schema, SchemaError

_TYPES = ("object", "array", "string", "number", "boolean", "null")
_KINDS = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
_DEPTH = 3
# A few seconds of work.
MAX_STEPS = 5_000_000


@dataclass
class Facts:
    """What is true of every value that a schema accepts. "number" includes integers."""

    types: set[str] = field(default_factory=lambda: set(_TYPES))
    values: list[Any] | None = None
    required: list[str] = field(default_factory=list)
    properties: dict[str, list[Schema]] = field(default_factory=dict)
    # The only keys that an object may have, if they are limited.
    keys: set[str] | None = None

    @property
    def size(self) -> int:
        return 1 + len(self.values or ()) + len(self.required) + len(self.properties)


class Logic:
    def __init__(self, references: References) -> None:
        self._references = references
        self._steps = 0

    def facts(self, *schemas: Schema) -> Facts:
        facts, pending, seen = Facts(), list(schemas), set()
        while pending:
            budget.check()
            node = pending.pop()
            if node is False:
                facts.types = set()
            elif isinstance(node, dict) and id(node) not in seen:
                seen.add(id(node))
                if "$ref" in node:
                    # Old drafts ignore what stands beside a reference.
                    pending.append(self._references.target(node))
                else:
                    _learn(facts, node)
                    pending += node.get("allOf", [])
        self._spend(len(seen) + facts.size)
        return facts

    def _spend(self, steps: int) -> None:
        """Every pair of a `oneOf`'s branches is compared, which a schema can make very slow."""
        budget.check()
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise SchemaError("its `oneOf`, `not` and `if` are too intricate to work out")

    def disjoint(self, first: Facts, second: Facts, depth: int = _DEPTH) -> bool:
        self._spend(first.size + second.size)
        shared = first.types & second.types
        if not shared:
            return True
        if first.values is not None and second.values is not None:
            return not _among(first.values, second.values, True)
        if shared != {"object"} or depth == 0:
            return False
        for one, other in ((first, second), (second, first)):
            for key in budget.each(one.required):
                if other.keys is not None and key not in other.keys:
                    return True
                if key in other.properties:
                    mine = self.facts(*one.properties.get(key, []))
                    if self.disjoint(mine, self.facts(*other.properties[key]), depth - 1):
                        return True
        return False

    def negations(self, schema: Schema, within: Facts, depth: int = _DEPTH) -> list[Schema]:
        """Schemas that each rule `schema` out, for values of which `within` is known."""
        facts = self.facts(schema)
        options: list[Schema] = []
        if within.values is not None and facts.values is not None:
            rest = _among(within.values, facts.values, False)
            return [{"enum": rest}] if rest else []
        if other_types := within.types - facts.types:
            options.append({"type": sorted(other_types)})
        if "object" in within.types:
            options += self._object_negations(facts, within, depth)
        if isinstance(schema, dict) and "not" in schema and "$ref" not in schema:
            options.append(schema["not"])
        return options

    def _object_negations(self, facts: Facts, within: Facts, depth: int) -> list[Schema]:
        optional = _among(facts.required, within.required, False)
        options: list[Schema] = [{"type": "object", "properties": {key: False}} for key in optional]
        for key, schemas in facts.properties.items() if depth else ():
            # A key that is not described here would have to be invented.
            if key in within.properties:
                known = self.facts(*within.properties[key])
                if wrong := self.negations({"allOf": schemas}, known, depth - 1):
                    value = {"anyOf": wrong}
                    options.append(
                        {"type": "object", "required": [key], "properties": {key: value}}
                    )
        return options


def _among(values: list[Any], others: list[Any], wanted: bool) -> list[Any]:
    """Those that are, or are not, in `others`. All arrays and objects count as one value."""

    def key(value: Any) -> Any:
        return type(value) if isinstance(value, dict | list) else value

    known = set(map(key, others))
    return [value for value in values if (key(value) in known) == wanted]


def _learn(facts: Facts, node: dict[str, Any]) -> None:
    named = node.get("type", "any")
    names = [named] if isinstance(named, str) else named
    if all(name in (*_TYPES, "integer") for name in names):
        facts.types &= {"number" if name == "integer" else name for name in names}
    values = [node["const"]] if "const" in node else node.get("enum")
    if values is None and facts.types == {"boolean"}:
        values = [True, False]
    if values is not None:
        facts.values = values if facts.values is None else _among(values, facts.values, True)
        facts.types &= {_KINDS.get(type(value), "number") for value in values}
    if isinstance(node.get("required"), list):
        facts.required += node["required"]
    for key, schema in node.get("properties", {}).items():
        facts.properties.setdefault(key, []).append(schema)
    if node.get("additionalProperties") is False and not node.get("patternProperties"):
        own = set(node.get("properties", {}))
        facts.keys = own if facts.keys is None else facts.keys & own
