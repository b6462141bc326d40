"""Takes out of a rewritten schema the keywords that leave a value no way to be written.

Afterwards the schema of every member and item compiles on its own, unless it is plainly `false`.
llguidance is the judge of that, so that the two cannot disagree.
"""

from collections.abc import Callable, Iterator
from typing import Any

from gateway.constraints import budget
from gateway.constraints.enforceable import COMBINING, Enforceable, name_of, options_of, values_in
from gateway.constraints.flaws import Report, types_of
from gateway.constraints.references import Schema
from gateway.constraints.trial import Trials

Node = dict[str, Any]

# Of two keywords that contradict each other, the one that comes first here stays.
_STRUCTURE = ("type", "properties", "items", "required", "additionalProperties")


def remove_contradictions(schema: Enforceable, trials: Trials, report: Report) -> None:
    """Changes `schema` in place."""
    _cut_endless_recursion(schema, report)
    tops = [*reversed(schema.definitions.values()), schema.root]
    nodes = [each for top in tops for each in _innermost_first(top)]
    for node, _ in budget.each(nodes):
        _drop_impossible_keys(node, report)
        if node.keys() - {*_STRUCTURE, *COMBINING}:
            _keep_what_compiles(node, lambda each: trials.error_in_schema(_outline(each)), report)

    def error_in(node: Node) -> str:
        error = trials.error_in_schema(schema.document(node))
        if "circular references" in error and not trials.error_in_schema(schema.document()):
            schema.starts_at_root = True
            return trials.error_in_schema(schema.document(node))
        return error

    for node, is_value in budget.each(nodes):
        # One option of several may well be impossible. A value may not.
        if is_value and _intersects(node):
            _keep_what_compiles(node, error_in, report)


def _innermost_first(node: Schema, is_value: bool = True) -> Iterator[tuple[Node, bool]]:
    if isinstance(node, dict):
        for value in values_in(node):
            yield from _innermost_first(value)
        for option in options_of(node):
            yield from _innermost_first(option, False)
        yield node, is_value


def _keep_what_compiles(node: Node, error_in: Callable[[Node], str], report: Report) -> None:
    if not error_in(node):
        return
    kept: Node = {}
    for keyword in dict.fromkeys([*(key for key in _STRUCTURE if key in node), *node]):
        if error := error_in(kept | {keyword: node[keyword]}):
            report(keyword, f"`{keyword}` cannot be met ({error})")
            del node[keyword]
        else:
            kept[keyword] = node[keyword]


def _outline(node: Node) -> Node:
    """The node's own keywords, with no more of its parts than whether they are `false`."""
    outline = {key: value for key, value in node.items() if key not in COMBINING}
    for key in outline.keys() & {"properties", "patternProperties"}:
        outline[key] = {name: each is not False for name, each in node[key].items()}
    for key in outline.keys() & {"items", "additionalProperties"}:
        outline[key] = node[key] is not False
    if "prefixItems" in outline:
        outline["prefixItems"] = [each is not False for each in node["prefixItems"]]
    return outline


def _drop_impossible_keys(node: Node, report: Report) -> None:
    listed = node.get("properties", {})
    other = "patternProperties" in node or node.get("additionalProperties", True)
    possible = [key for key in node.get("required", ()) if listed.get(key, other) is not False]
    if possible != node.get("required", []):
        report("required", "`required` names a key that the object may not have")
        node["required"] = possible


def _intersects(node: Schema) -> bool:
    """Whether its parts could contradict each other, though each is possible."""
    if not isinstance(node, dict):
        return False
    if node.keys() == {"anyOf"}:
        return False in node["anyOf"] or any(map(_intersects, node["anyOf"]))
    return node.keys() != {"$ref"} and not node.keys().isdisjoint({*COMBINING, "patternProperties"})


def _cut_endless_recursion(schema: Enforceable, report: Report) -> None:
    endless, before = set(schema.definitions), -1
    while len(endless) != before:
        before = len(endless)
        for name in budget.each(reversed(schema.definitions)):
            if name in endless and _ends(schema.definitions[name], endless):
                endless.remove(name)
    for name in endless:
        report("$ref", "a `$ref` leads to no value, or to one that must contain itself")
        schema.definitions[name] = True


def _ends(node: Schema, endless: set[str]) -> bool:
    """Whether some value fits it without any of the `endless` definitions."""
    if not isinstance(node, dict):
        return bool(node)
    if "$ref" in node and name_of(node) in endless:
        return False
    # What is impossible in another way is dealt with later, and under its own name.
    parts = [*node.get("allOf", ())]
    if types_of(node) == {"object"}:
        parts += [node.get("properties", {}).get(key, True) for key in node.get("required", ())]
    elif types_of(node) == {"array"} and node.get("minItems"):
        parts += node.get("prefixItems", [node.get("items", True)])[: node["minItems"]]
    options = [
        each for key in ("anyOf", "oneOf") for each in node.get(key, ()) if each is not False
    ]
    return all(each is False or _ends(each, endless) for each in parts) and (
        not options or any(_ends(each, endless) for each in options)
    )
