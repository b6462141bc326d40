"""Finds the keywords of a schema whose values make no sense, and takes them out."""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gateway.constraints import budget
from gateway.constraints.references import References, Schema, SchemaError

# Told of each flaw: its keyword, and what is wrong with it. It may raise.
Report = Callable[[str, str], None]

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")


def types_of(node: dict[str, Any]) -> set[str]:
    """For a node whose `type` has no flaw."""
    named = node.get("type", "any")
    names = set(TYPES if named == "any" else [named] if isinstance(named, str) else named)
    return names | {"integer"} if "number" in names else names


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e308


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_list(value: Any, of: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(of, value))


def _is_names(value: Any) -> bool:
    return _is_list(value, lambda each: isinstance(each, str))


def _is_type(value: Any) -> bool:
    return value in (*TYPES, "any") or (bool(value) and _is_list(value, TYPES.__contains__))


def _is_needs(value: Any) -> bool:
    return isinstance(value, dict) and all(
        isinstance(each, str) or _is_names(each) or _is_schema(each) for each in value.values()
    )


class _Rule(NamedTuple):
    holds: Callable[[Any], bool]
    wanted: str
    # The keyword says nothing about values of any other type.
    about: str | None = None


_SCHEMA = _Rule(_is_schema, "a schema")
_SCHEMAS = _Rule(lambda v: _is_list(v, _is_schema), "a list of schemas")
_OPTIONS = _Rule(lambda v: bool(v) and _SCHEMAS.holds(v), "a list of one or more schemas")
_EITHER = _Rule(lambda v: _is_schema(v) or _SCHEMAS.holds(v), "a schema or a list of them")
_MAP = _Rule(lambda v: isinstance(v, dict), "an object of schemas")
_COUNT = _Rule(_is_count, "a whole number, 0 or more")
_BOUND = _Rule(lambda v: _is_number(v) or isinstance(v, bool), "a number", "integer")
_STEP = _Rule(lambda v: _is_number(v) and v != 0, "a number other than 0", "integer")
_COUNTS = {
    f"{end}{what}": _COUNT._replace(about=about)
    for end in ("min", "max")
    for what, about in (("Length", "string"), ("Items", "array"), ("Properties", "object"))
}
_HOLDERS = {
    **dict.fromkeys(("additionalProperties", "additionalItems"), _SCHEMA),
    **dict.fromkeys(("not", "if", "then", "else"), _SCHEMA),
    **dict.fromkeys(("allOf", "prefixItems"), _SCHEMAS),
    **dict.fromkeys(("anyOf", "oneOf"), _OPTIONS),
    **dict.fromkeys(("items", "extends"), _EITHER),
}
_MAPS = {
    **dict.fromkeys(("properties", "patternProperties"), _MAP),
    **dict.fromkeys(
        ("dependencies", "dependentRequired", "dependentSchemas"),
        _Rule(_is_needs, "an object of schemas or of lists of names"),
    ),
}
_LISTS = {
    "enum": _Rule(lambda v: isinstance(v, list) and bool(v), "a list of one or more values"),
    # Draft 3 has a flag here.
    "required": _Rule(lambda v: _is_names(v) or isinstance(v, bool), "a list of names"),
}
_SCALARS = {
    **_COUNTS,
    **dict.fromkeys(("minimum", "maximum"), _Rule(_is_number, "a number", "integer")),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), _BOUND),
    **dict.fromkeys(("multipleOf", "divisibleBy"), _STEP),
    "pattern": _Rule(lambda v: isinstance(v, str), "a string", "string"),
    "$ref": _Rule(lambda v: isinstance(v, str), "a string"),
}
_TYPE = _Rule(_is_type, f"one of {', '.join(TYPES)}, or a list of them")
_RULES = {"type": _TYPE} | _HOLDERS | _MAPS | _LISTS | _SCALARS
# Generators write these for "none", and they can mean nothing else. PHP's empty object is [].
_ABSENT: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("items", "prefixItems", "additionalItems"), (None,)),
    "patternProperties": (None, []),
    "properties": ([],),
}


def repair(root: Schema, references: References, report: Report) -> None:
    """Changes `root` in place, and all that it refers to."""
    pending, seen = [root], set()
    while pending:
        budget.check()
        node = pending.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen.add(id(node))
        _repair_node(node, report)
        pending += _subschemas(node)
        if "$ref" in node:
            try:
                pending.append(references.target(node))
            except SchemaError as error:
                report("$ref", str(error))
                del node["$ref"]


def legible(schema: dict[str, Any]) -> dict[str, Any]:
    """A copy for a chat template, which loops over what should be lists and objects.

    A wrong word or number, such as `"type": "str"`, stays: it tells the model something.
    """
    pending = [copy := json.loads(json.dumps(schema))]
    while pending:
        budget.check()
        if isinstance(node := pending.pop(), dict):
            _repair_node(node, lambda *_: None, keeps_words=True)
            pending += _subschemas(node)
    return dict(copy)


def _repair_node(node: dict[str, Any], report: Report, *, keeps_words: bool = False) -> None:
    # The type comes first, since the others depend on it.
    for keyword in sorted((key for key in node if key in _RULES), key="type".__ne__):
        rule, value = _RULES[keyword], node[keyword]
        if rule.holds(value):
            _repair_within(node, keyword, report)
            continue
        if keeps_words and (keyword == "type" or keyword in _SCALARS) and value is not None:
            continue
        del node[keyword]
        is_moot = keeps_words or (rule.about and rule.about not in types_of(node))
        if not (is_moot or value in _ABSENT.get(keyword, ())):
            report(keyword, f"`{keyword}` must be {rule.wanted}, not {_shown(value)}")
        if keyword == "required" and isinstance(value, list):
            node[keyword] = [each for each in value if isinstance(each, str)]


def _repair_within(node: dict[str, Any], keyword: str, report: Report) -> None:
    if keyword in _COUNTS:
        node[keyword] = int(node[keyword])
    elif _RULES[keyword] is _MAP:
        for name, each in budget.each(node[keyword].items()):
            if not _is_schema(each):
                where = f"the schema of {_shown(name)} in `{keyword}`"
                report(keyword, f"{where} must be an object or a boolean, not {_shown(each)}")
                node[keyword][name] = {"description": each} if isinstance(each, str) else {}


def _subschemas(node: dict[str, Any]) -> Iterator[Any]:
    for keyword, value in node.items():
        if keyword in _MAPS:
            yield from value.values()
        elif keyword in _HOLDERS:
            yield from value if isinstance(value, list) else [value]


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:60]}…"
