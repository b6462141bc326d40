"""Rewrites a JSON Schema of any draft into one that llguidance enforces in full.

Whatever the result accepts, the original accepts too, apart from the keywords that are
reported as not enforced. Every reference in the result points into its top-level `$defs`.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from gateway.constraints import budget
from gateway.constraints.contradictions import remove_contradictions
from gateway.constraints.enforceable import Enforceable as Enforceable
from gateway.constraints.enforceable import as_object
from gateway.constraints.flaws import Report, repair
from gateway.constraints.logic import Logic
from gateway.constraints.references import References, Schema, SchemaError
from gateway.constraints.trial import Trials

MAX_SCHEMA_CHARACTERS = 2**20
MAX_DEPTH = 64
# These bound the rewriting, which can copy a part many times.
MAX_NODES = 100_000
MAX_GRAMMAR_CHARACTERS = 2**23
# Of one object. llguidance's work grows with the square of each, or faster.
MAX_KEYS, MAX_KEY_PATTERNS = 5000, 64
_MOST_BRANCHES = 128
_LARGEST_EXACT = 2**53

_COPIED = (
    *("enum", "const", "minLength", "maxLength", "minItems", "maxItems"),
    *("minimum", "maximum", "multipleOf"),
)
# Any other format is only an annotation.
_FORMATS = (
    *("date-time", "time", "date", "duration", "email"),
    *("hostname", "ipv4", "ipv6", "uuid", "uri"),
)
# Keywords that a grammar cannot express, and the values with which they ask for nothing.
_BEYOND_GRAMMARS: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "contains": (),
    "propertyNames": (True, {}, {"type": "string"}),
    "unevaluatedItems": (True, {}),
    "unevaluatedProperties": (True, {}),
    "$dynamicRef": (),
    "$recursiveRef": (),
    "disallow": (),
}
_COMBINING = (
    *("$ref", "allOf", "anyOf", "oneOf", "not", "if", "extends"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
)
# Errors that no dialect of regular expressions would be without.
_BROKEN_PATTERN = re.compile("unclosed group|unopened group|invalid repetition count range")
_ANNOTATIONS = {"type", "title", "description"}


def enforceable(schema: Any, trials: Trials, report: Report, *, is_tool: bool) -> Enforceable:
    if len(text := json.dumps(schema)) > MAX_SCHEMA_CHARACTERS:
        raise SchemaError(f"it has over {MAX_SCHEMA_CHARACTERS} characters")
    # Flaws are taken out of a copy.
    root = _as_arguments(json.loads(text), report) if is_tool else json.loads(text)
    references = References(root)
    repair(root, references, report)
    result = _Rewriter(root, references, trials, report).run()
    if is_tool:
        # An old draft drops what stands beside a reference, and arguments must be an object.
        result.root["type"] = "object"
        remove_contradictions(result, trials, report)
    return result


def _as_arguments(schema: Any, report: Report) -> dict[str, Any]:
    if not isinstance(schema, dict):
        report("parameters", "`parameters` must be an object")
        return {"type": "object"}
    named = schema.get("type", "object")
    if "object" not in (named if isinstance(named, list) else [named]):
        report("type", 'its `type` must be "object"')
    elif not any(value for key, value in schema.items() if key not in _ANNOTATIONS):
        schema.setdefault("additionalProperties", False)
    return schema | {"type": "object"}


class _Rewriter:
    def __init__(
        self, root: Schema, references: References, trials: Trials, report: Report
    ) -> None:
        self._root, self._references, self._trials, self._report = root, references, trials, report
        self._logic = Logic(self._references)
        draft = str(root.get("$schema", "")) if isinstance(root, dict) else ""
        self._ignores_siblings = bool(re.search("draft-0[3-7]", draft))
        self._names: dict[tuple[int, bool], str] = {}
        self._pending: list[tuple[str, Schema, bool]] = []
        self._unenforced: set[str] = set()
        self._depth = self._nodes = self._characters = 0

    def run(self) -> Enforceable:
        root, definitions = as_object(self._rewrite(self._root)), {}
        while self._pending:
            name, target, alone = self._pending.pop()
            definitions[name] = self._rewrite(target, alone)
        return Enforceable(root, definitions, frozenset(self._unenforced))

    def _rewrite(self, node: Schema, alone: bool = True) -> Schema:
        """`alone` says that no other schema describes the same value."""
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            raise SchemaError(f"a schema must be an object or a boolean, not {str(node)[:40]!r}")
        budget.check()
        self._depth, self._nodes = self._depth + 1, self._nodes + 1
        if self._depth > MAX_DEPTH or self._nodes > MAX_NODES:
            raise SchemaError(f"it is over {MAX_DEPTH} levels deep, or has over {MAX_NODES} parts")
        if "$ref" in node and self._ignores_siblings:
            result = self._reference(node, alone)
        else:
            result = self._keywords(node, alone)
        self._depth -= 1
        return result

    def _keywords(self, node: dict[str, Any], alone: bool) -> dict[str, Any]:
        combining = [key for key in _COMBINING if key in node]
        simple = alone and not combining
        result = self._scalars(node) | self._array(node, simple) | self._object(node, simple)
        self._count(result)
        # A lone reference or union passes on the freedom to close its objects.
        only_child = alone and len(combining) == 1 and result.keys() <= {"type"}
        if parts := self._combinations(node, only_child):
            result |= parts[0] if len(parts) == 1 else {"allOf": parts}
        for key, harmless in _BEYOND_GRAMMARS.items():
            if key in node and node[key] not in harmless and not _is_moot(key, result):
                self._unenforced.add(key)
        return result

    def _count(self, rewritten: dict[str, Any]) -> None:
        """What the node itself will add to the grammar's text."""
        own = [rewritten.get(key) for key in ("enum", "const", "pattern", "required")]
        own += [*rewritten.get("properties", ()), *rewritten.get("patternProperties", ())]
        self._characters += len(repr(own))
        if self._characters > MAX_GRAMMAR_CHARACTERS:
            raise SchemaError(f"it makes a grammar of over {MAX_GRAMMAR_CHARACTERS} characters")

    def _enforces(self, keyword: str, sample: Schema) -> bool:
        """Whether llguidance takes the keyword as it is used in `sample`."""
        error = self._trials.error_in_schema(sample)
        if broken := _BROKEN_PATTERN.search(error):
            self._report(keyword, f"`{keyword}` has a broken regular expression: {broken[0]}")
        elif error:
            self._unenforced.add(keyword)
        return not error

    def _reference(self, node: dict[str, Any], alone: bool) -> dict[str, Any]:
        target = self._references.target(node)
        if (id(target), alone) not in self._names:
            name = self._names[id(target), alone] = f"d{len(self._names)}"
            self._pending.append((name, target, alone))
        return {"$ref": f"#/$defs/{self._names[id(target), alone]}"}

    def _scalars(self, node: dict[str, Any]) -> dict[str, Any]:
        result = {key: node[key] for key in _COPIED if key in node}
        if node.get("type", "any") != "any":
            result["type"] = node["type"]
        _modernise_numbers(node, result)
        if node.get("format") in _FORMATS:
            result["format"] = node["format"]
        pattern = node.get("pattern")
        if pattern is not None and self._enforces(
            "pattern", {"type": "string", "pattern": pattern}
        ):
            result["pattern"] = pattern
        return result

    def _array(self, node: dict[str, Any], alone: bool) -> dict[str, Any]:
        first, rest = node.get("prefixItems"), node.get("items")
        if isinstance(rest, list):
            first, rest = rest, node.get("additionalItems")
        result = {} if first is None else {"prefixItems": [self._rewrite(e, alone) for e in first]}
        return result if rest is None else result | {"items": self._rewrite(rest, alone)}

    def _object(self, node: dict[str, Any], alone: bool) -> dict[str, Any]:
        properties = node.get("properties", {})
        _check_size(node)
        result: dict[str, Any] = {}
        for key in ("properties", "patternProperties"):
            if node.get(key):
                result[key] = {name: self._rewrite(each, alone) for name, each in node[key].items()}
        # Draft 3 marks a required property on the property itself.
        required = [
            k for k, v in properties.items() if isinstance(v, dict) and v.get("required") is True
        ]
        if not isinstance(node.get("required", True), bool):
            required = [*node["required"], *required]
        if required:
            result["required"] = list(dict.fromkeys(required))
        if "additionalProperties" in node:
            result["additionalProperties"] = self._rewrite(node["additionalProperties"], alone)
        elif (
            alone
            and properties
            and set(required) <= set(properties)
            and "minProperties" not in node
        ):
            # Models ramble on with invented keys wherever they may.
            result["additionalProperties"] = False
        return self._with_what_compiles(result, node)

    def _with_what_compiles(self, result: dict[str, Any], node: dict[str, Any]) -> dict[str, Any]:
        """llguidance takes patterns of keys and counts of keys only in some combinations."""
        properties = node.get("properties", {})
        patterns = dict.fromkeys(result.get("patternProperties", ()), True)
        if patterns and not self._enforces("patternProperties", {"patternProperties": patterns}):
            del result["patternProperties"]
            result.pop("additionalProperties", None)
        if counts := {key: node[key] for key in ("minProperties", "maxProperties") if key in node}:
            outline = result | {"properties": dict.fromkeys(properties, True)} | counts
            outline |= {
                "patternProperties": {},
                "additionalProperties": bool(result.get("additionalProperties", True)),
            }
            if not self._trials.error_in_schema(outline):
                result.update(counts.items())
            else:
                self._unenforced |= counts.keys()
        return result

    def _combinations(self, node: dict[str, Any], only_child: bool) -> list[dict[str, Any]]:
        """Schemas that must all hold beside the node's own keywords."""
        parts = [self._reference(node, only_child)] if "$ref" in node else []
        extends = node.get("extends", [])
        if all_of := [
            *node.get("allOf", []),
            *(extends if isinstance(extends, list) else [extends]),
        ]:
            alone = only_child and len(all_of) == 1
            parts.append({"allOf": [self._rewrite(each, alone) for each in all_of]})
        if "anyOf" in node:
            parts.append(self._any_of(node["anyOf"], only_child))
        rewrites: dict[str, Callable[[dict[str, Any], bool], list[dict[str, Any]]]] = {
            "oneOf": self._one_of,
            "not": self._not,
            "if": self._conditional,
        }
        for key, rewrite in rewrites.items():
            parts += rewrite(node, only_child) if key in node else []
        return parts + self._dependencies(node)

    def _any_of(self, options: list[Schema], alone: bool = False) -> dict[str, Any]:
        return {"anyOf": [self._rewrite(option, alone) for option in options]}

    def _one_of(self, node: dict[str, Any], only_child: bool) -> list[dict[str, Any]]:
        branches, logic = node["oneOf"], self._logic
        if len(branches) > _MOST_BRANCHES:
            return [{"oneOf": self._any_of(branches, only_child)["anyOf"]}]
        given = [logic.facts(branch) for branch in branches]
        options = []
        for index, branch in enumerate(branches):
            rewritten, own = self._rewrite(branch, only_child), logic.facts(node, branch)
            if only_child and own.types == {"object"} and self._is_closed(branch):
                own.keys = set(own.properties)
            exclusions: list[Schema] = []
            for other, facts in enumerate(given):
                if other != index and not logic.disjoint(own, facts):
                    if negations := logic.negations(branches[other], own):
                        # Each rival multiplies the branch by its number of ways to fail.
                        exclusions.append(self._any_of(negations[: 1 if exclusions[2:] else 4]))
                    else:
                        self._unenforced.add("oneOf")
            options.append({"allOf": [rewritten, *exclusions]} if exclusions else rewritten)
        return [{"anyOf": options}]

    def _is_closed(self, branch: Schema) -> bool:
        """Whether rewriting it alone leaves it no keys but those that it lists."""
        if isinstance(branch, dict) and branch.keys() == {"$ref"}:
            branch = self._references.target(branch)
        if not isinstance(branch, dict) or any(key in branch for key in _COMBINING):
            return False
        shallow = branch | {"properties": dict.fromkeys(branch.get("properties", {}), True)}
        rewritten = self._object(shallow, alone=True)
        return (
            rewritten.get("additionalProperties") is False and "patternProperties" not in rewritten
        )

    def _not(self, node: dict[str, Any], _: bool) -> list[dict[str, Any]]:
        own = self._logic.facts(node)
        if self._logic.disjoint(own, self._logic.facts(node["not"])):
            return []
        if negations := self._logic.negations(node["not"], own):
            return [self._any_of(negations)]
        self._unenforced.add("not")
        return []

    def _conditional(self, node: dict[str, Any], _: bool) -> list[dict[str, Any]]:
        negations = self._logic.negations(node["if"], self._logic.facts(node))
        if not negations:
            self._unenforced.add("if")
            return []
        holds = {"allOf": [node["if"], node.get("then", True)]}
        return [self._any_of([holds, {"allOf": [{"anyOf": negations}, node.get("else", True)]}])]

    def _dependencies(self, node: dict[str, Any]) -> list[dict[str, Any]]:
        parts = []
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for key, needs in budget.each(node.get(keyword, {}).items()):
                needs = [needs] if isinstance(needs, str) else needs
                present = {"required": [key, *needs]} if isinstance(needs, list) else needs
                parts.append(self._any_of([{"properties": {key: False}}, present]))
        # Each one doubles the grammar.
        if len(parts) > 6:
            self._unenforced.add("dependencies")
            return []
        return parts


def _check_size(node: dict[str, Any]) -> None:
    limits = {"properties": MAX_KEYS, "required": MAX_KEYS, "patternProperties": MAX_KEY_PATTERNS}
    for keyword, most in limits.items():
        if isinstance(value := node.get(keyword), dict | list) and len(value) > most:
            raise SchemaError(f"an object has {len(value)} `{keyword}`, and the most is {most}")


def _is_moot(keyword: str, rewritten: dict[str, Any]) -> bool:
    if keyword == "uniqueItems":
        is_array = "array" in rewritten.get("type", "array")
        return not is_array or rewritten.get("maxItems", 2) < 2
    return keyword == "unevaluatedProperties" and "additionalProperties" in rewritten


def _modernise_numbers(node: dict[str, Any], result: dict[str, Any]) -> None:
    if "divisibleBy" in node:
        result["multipleOf"] = node["divisibleBy"]
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        # Up to draft 4 this is a flag on the plain bound.
        if node.get(exclusive) is True and bound in result:
            result[exclusive] = result.pop(bound)
        elif not isinstance(node.get(exclusive, False), bool):
            result[exclusive] = node[exclusive]
    for bound, sign in (("minimum", -1), ("maximum", 1)):
        # Generators write out the limits of 64 bits, which overflow llguidance's ranges.
        if result.get("type") == "integer" and sign * result.get(bound, 0) > _LARGEST_EXACT:
            result[bound] = sign * _LARGEST_EXACT
