"""Rules for JSON with any spacing. Other notations change how its parts are spelled."""

import json
from collections.abc import Callable, Hashable

from gateway.chat.syntax.lark import LarkWriter, one_of, without
from gateway.chat.syntax.pieces import SPACE
from gateway.chat.syntax.signature import Branch, Signature, beyond, members
from gateway.constraints import budget
from gateway.constraints.builder import ANY_TEXT, literal
from gateway.constraints.references import Schema

# A key has only one spelling, so that one which the schema lists cannot pass for another.
_ANY_KEY = r'/"([^"\\\x00-\x1F]|\\["\\bfnrt])*"/'
_LONGEST = 2**31 - 1


def raw_text(branch: Branch, closer: str, tool: Signature) -> str:
    """A terminal for a string that has no escapes, up to and with the terminal `closer`."""
    if tool.text:
        return f"{without(tool.text.bare, [closer])} {closer}"
    least, most = int(branch.get("minLength", 0)), int(branch.get("maxLength", _LONGEST))
    text = f"/(?s:.{_times(least, most)})/" if least or most < _LONGEST else ANY_TEXT
    return f"{without(text, [closer]) if least else text} {closer}"


class ValueRules:
    def __init__(self, tool: Signature, writer: LarkWriter) -> None:
        self._tool, self._writer = tool, writer
        self._dialect: Hashable = "json"
        self._space = writer.expression(SPACE)
        self._comma = writer.rule(f'"," {self._space}')

    def value(self, schema: Schema) -> str:
        def body() -> str:
            branches = self._tool.branches(schema)
            if not branches or self.must_be_json(branches):
                return self._writer.json(self._tool, schema)
            return " | ".join(map(self.branch, budget.each(branches)))

        return self._writer.recursive((self._dialect, id(schema)), body)

    def must_be_json(self, branches: list[Branch]) -> bool:
        """Whether to leave the value to the builder, which allows only the usual spacing."""
        nested = [each for each in branches if each["type"] in ("array", "object")]
        return any("enum" in each for each in nested) or bool(
            beyond(branches) - {"pattern", "format"}
        )

    def branch(self, branch: Branch) -> str:
        if branch["type"] == "array":
            return f'"[" {self._space} {self._items(branch)} "]"'
        if branch["type"] == "object":
            return f'"{{" {self.members(branch, _json_key, _ANY_KEY)} "}}"'
        if self._tool.text:
            return self._tool.text.quoted
        return self._writer.json(self._tool, {k: v for k, v in branch.items() if v is not None})

    def members(
        self, branch: Branch, spell: Callable[[str], str], any_key: str, assign: str = ":"
    ) -> str:
        """`spell` gives the lexeme of a listed key, and `any_key` is that of the others."""
        (listed, other), required = members(branch), set(branch.get("required", []))
        keys = {key: spell(key) for key in budget.each(listed)}

        def member(key: str, schema: Schema) -> str:
            return f"{key} {literal(assign)} {self._space} {self.value(schema)} {self._space}"

        rules = {k: member(keys[k], s) for k, s in listed.items() if self._tool.branches(s)}
        unlisted = any_key + (f" & ~{one_of(keys.values())}" if keys else "")
        in_any_order = self._writer.builder.any_order(
            [rule for key, rule in rules.items() if key in required],
            [rule for key, rule in rules.items() if key not in required],
            self._comma,
            member(self._writer.lexeme(unlisted), other) if self._tool.branches(other) else "",
        )
        return in_any_order and f"{self._space} {in_any_order}"

    def _items(self, branch: Branch) -> str:
        schema = True if "prefixItems" in branch else branch.get("items", True)
        least, most = int(branch.get("minItems", 0)), int(branch.get("maxItems", _LONGEST + 1))
        if most == 0 or not self._tool.branches(schema):
            return ""
        item = f"{self.value(schema)} {self._space}"
        more = f"({self._comma} {item}){_times(max(least - 1, 0), most - 1)}" if most > 1 else ""
        return f"({item} {more}){'' if least else '?'}"


def _json_key(key: str) -> str:
    return literal(json.dumps(key, ensure_ascii=False))


def _times(least: int, most: int) -> str:
    return f"{{{least},{most if most < _LONGEST else ''}}}"
