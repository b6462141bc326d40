"""A schema as `schema.py` has rewritten it. Its references all point into `definitions`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gateway.constraints import budget
from gateway.constraints.references import Schema

ITEM_SEPARATOR, KEY_SEPARATOR = ", ", ": "
COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
_STYLE = {
    "item_separator": ITEM_SEPARATOR,
    "key_separator": KEY_SEPARATOR,
    "whitespace_flexible": False,
}


@dataclass
class Enforceable:
    root: dict[str, Any]
    definitions: dict[str, Schema]
    unenforced: frozenset[str]
    # llguidance follows some circles of references only if it enters them from the root.
    starts_at_root: bool = False

    def document(self, part: Schema | None = None) -> dict[str, Any]:
        """The schema, or a part of it, ready for llguidance: one line, ordinary spacing."""
        body = self.root if part is None else as_object(part)
        if self.starts_at_root and part is not None:
            body = {"allOf": [{"anyOf": [True, self.root]}, body]}
        used, pending = {}, [body]
        while pending:
            budget.check()
            if isinstance(node := pending.pop(), dict):
                pending += [*values_in(node), *options_of(node)]
                if "$ref" in node and (name := name_of(node)) not in used:
                    used[name] = self.definitions[name]
                    pending.append(used[name])
        return body | {"$defs": used, "x-guidance": _STYLE}

    def target(self, node: dict[str, Any]) -> Schema:
        return self.definitions[name_of(node)]


def as_object(schema: Schema) -> dict[str, Any]:
    return schema if isinstance(schema, dict) else {"allOf": [schema]}


def name_of(reference: dict[str, Any]) -> str:
    return str(reference["$ref"].rpartition("/")[2])


def values_in(node: dict[str, Any]) -> Iterator[Schema]:
    """The schemas of an object's members and an array's items."""
    for keyword in ("properties", "patternProperties"):
        yield from node.get(keyword, {}).values()
    yield from node.get("prefixItems", ())
    yield from (node[key] for key in ("items", "additionalProperties") if key in node)


def options_of(node: dict[str, Any]) -> list[Schema]:
    """The schemas that describe the same value as `node`."""
    return [*node.get("allOf", ()), *node.get("anyOf", ()), *node.get("oneOf", ())]
