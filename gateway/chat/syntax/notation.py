"""Arguments in a notation that nests as JSON does, but is spelled otherwise."""

import json
import re
from dataclasses import dataclass
from typing import Any

from gateway.chat.cursor import Cursor, Reading, Sink
from gateway.chat.syntax.lark import LarkWriter, one_of, without
from gateway.chat.syntax.pieces import SPACE, Arguments
from gateway.chat.syntax.signature import Branch, Signature, beyond, members
from gateway.chat.syntax.transcoding import CONSTANTS, Transcoder
from gateway.constraints import budget
from gateway.constraints.builder import ANY_TEXT, literal
from gateway.constraints.references import Schema

_QUOTED = r"""(/"([^"\\]|\\(?s:.))*"/ | /'([^'\\]|\\(?s:.))*'/)"""
_BARE_KEY = r"""/[^\s:=,<"'(){}\[\]]([^\n:=,<"'(){}\[\]]*[^\s:=,<"'(){}\[\]])?/"""
_UNQUOTED = re.compile(r"""[^\n:=,<"'(){}\[\]]+""")


def raw_text(branch: Branch, closer: str) -> str:
    """A terminal for a string that has no escapes, up to and with the terminal `closer`."""
    least, most = int(branch.get("minLength", 0)), branch.get("maxLength")
    text = f"/(?s:.{{{least},{'' if most is None else int(most)}}})/"
    return f"{without(text, [closer]) if least else ANY_TEXT if most is None else text} {closer}"


def constants(branch: Branch) -> list[str]:
    """The spellings, JSON's and Python's, of a boolean or of null."""
    values = branch.get("enum", [None] if branch["type"] == "null" else [True, False])
    return [word for word, text in CONSTANTS.items() if json.loads(text) in values]


@dataclass(frozen=True, eq=False)
class Notation(Arguments):
    """It is the members alone: the brackets around the arguments belong to the call."""

    # What stands between an argument's name and its value, and after the last argument.
    assign: str
    closer: str
    # What stands around a string that has no escapes. Without it, strings are Python's.
    quote: str = ""

    @property
    def marks(self) -> tuple[str, ...]:  # type: ignore[override]
        return (self.quote,)

    def spell(self, arguments: dict[str, Any]) -> str:
        spelled = (f"{key}{self.assign}{self.spell_value(each)}" for key, each in arguments.items())
        return ("," if self.quote else ", ").join(spelled)

    def spell_value(self, value: Any) -> str:
        if not self.quote:
            return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
        if isinstance(value, dict):
            return f"{{{self.spell(value)}}}"
        if isinstance(value, list):
            return f"[{','.join(map(self.spell_value, value))}]"
        return self.quote + value + self.quote if isinstance(value, str) else json.dumps(value)

    def rule(self, tool: Signature, writer: LarkWriter) -> str:
        tool.leave_unenforced(beyond([tool.root]), writer.builder)
        rules = NotationRules(self, tool, writer)
        return writer.once((self, tool.name), lambda: rules.members(tool.root, is_top=True))

    def read(self, cursor: Cursor, tool: Signature, sink: Sink) -> Reading[bool]:
        odd = [key for key in members(tool.root)[0] if not _UNQUOTED.fullmatch(key)]
        return Transcoder(cursor, sink, self.quote).members(self.assign, self.closer, odd)


class NotationRules:
    def __init__(self, notation: Notation, tool: Signature, writer: LarkWriter) -> None:
        self._notation, self._tool, self._writer = notation, tool, writer
        self._space = writer.expression(SPACE)
        self._comma = writer.rule(f'"," {self._space}')

    def value(self, schema: Schema) -> str:
        key = (self._notation, None if schema is True else self._tool.name, id(schema))
        return self._writer.recursive(key, lambda: self._value(schema))

    def branch(self, branch: Branch) -> str:
        kind, space = branch["type"], self._space
        if kind in ("boolean", "null"):
            return one_of(map(literal, constants(branch))) or ""
        if kind in ("number", "integer"):
            return self._writer.json(self._tool, {k: v for k, v in branch.items() if v is not None})
        if "enum" in branch:
            return one_of(map(self._exactly, budget.each(branch["enum"]))) or ""
        if kind == "string":
            quote = literal(self._notation.quote)
            return self._writer.lazy(f"{quote} {raw_text(branch, quote)}" if quote else _QUOTED)
        if kind == "array":
            return f'"[" {space} {self._items(branch)} "]"'
        return f'"{{" {self.members(branch, is_top=False)} "}}"'

    def members(self, branch: Branch, *, is_top: bool) -> str:
        is_bare = is_top or bool(self._notation.quote)
        assign = literal(self._notation.assign if is_top else ":")
        (listed, other), required = members(branch), branch.get("required", [])
        keys = {key: literal(key) if is_bare else self._exactly(key) for key in listed}

        def member(key: str, schema: Schema) -> str:
            return f"{key} {assign} {self._space} {self.value(schema)} {self._space}"

        rules = {k: member(keys[k], s) for k, s in listed.items() if self._tool.branches(s)}
        unlisted = f" & ~{one_of(keys.values())}" if keys else ""
        any_key = self._writer.lexeme((_BARE_KEY if is_bare else _QUOTED) + unlisted)
        in_any_order = self._writer.builder.any_order(
            [rule for key, rule in rules.items() if key in required],
            [rule for key, rule in rules.items() if key not in required],
            self._comma,
            member(any_key, other) if self._tool.branches(other) else "",
        )
        return f"{self._space} {in_any_order}"

    def _value(self, schema: Schema) -> str:
        branches = self._tool.branches(schema)
        unenforced = beyond(branches)
        if not self._notation.quote:
            unenforced |= {key for b in branches for key in ("minLength", "maxLength") if key in b}
        if (unenforced and self._tool.strict) or not branches:
            # The parser reads JSON too, in which all of the schema can be enforced.
            return self._writer.json(self._tool, schema)
        self._tool.leave_unenforced(unenforced, self._writer.builder)
        return " | ".join(map(self.branch, branches))

    def _items(self, branch: Branch) -> str:
        schema = True if "prefixItems" in branch else branch.get("items", True)
        least, most = int(branch.get("minItems", 0)), branch.get("maxItems")
        if most == 0 or not self._tool.branches(schema):
            return ""
        item = f"{self.value(schema)} {self._space}"
        count = f"{{{max(least - 1, 0)},{'' if most is None else int(most) - 1}}}"
        more = "" if most == 1 else f"({self._comma} {item}){count}"
        return f"({item} {more}){'' if least else '?'}"

    def _exactly(self, value: Any) -> str:
        spellings = [self._notation.spell_value(value)]
        spellings += [] if self._notation.quote else [repr(value)]
        return one_of(map(literal, spellings)) or ""


# name="value", count=2, as in a call in Python. Values may be JSON too.
PYTHON = Notation("=", ")")
