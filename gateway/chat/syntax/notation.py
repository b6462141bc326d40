"""Arguments in a notation that nests as JSON does, but is spelled otherwise."""

import json
import re
from dataclasses import dataclass
from typing import Any

from gateway.chat.cursor import Cursor, Reading, Sink
from gateway.chat.syntax.lark import LarkWriter, one_of
from gateway.chat.syntax.pieces import Arguments
from gateway.chat.syntax.signature import Branch, Signature, beyond, members
from gateway.chat.syntax.transcoding import CONSTANTS, Transcoder
from gateway.chat.syntax.values import ValueRules, raw_text
from gateway.constraints.builder import literal

_QUOTED = r"""(/"([^"\\]|\\(?s:.))*"/ | /'([^'\\]|\\(?s:.))*'/)"""
_NOT_IN_KEYS = r""":=,<"'(){}\[\]"""
_BARE_KEY = rf"/[^\s{_NOT_IN_KEYS}]([^\n{_NOT_IN_KEYS}]*[^\s{_NOT_IN_KEYS}])?/"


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
        return writer.once(
            (self, tool.name), lambda: rules.members(tool.root, literal, _BARE_KEY, self.assign)
        )

    def read(self, cursor: Cursor, tool: Signature, sink: Sink) -> Reading[bool]:
        odd = [key for key in members(tool.root)[0] if re.search(f"[{_NOT_IN_KEYS}]", key)]
        return Transcoder(cursor, sink, self.quote).members(self.assign, self.closer, odd)


class NotationRules(ValueRules):
    def __init__(self, notation: Notation, tool: Signature, writer: LarkWriter) -> None:
        super().__init__(tool, writer)
        self._notation, self._dialect = notation, notation

    def must_be_json(self, branches: list[Branch]) -> bool:
        """The parser reads JSON too, in which all of a strict tool's schema can be enforced."""
        unenforced = beyond(branches)
        if not self._notation.quote:
            unenforced |= {key for b in branches for key in ("minLength", "maxLength") if key in b}
        if not self._tool.strict:
            self._tool.leave_unenforced(unenforced, self._writer.builder)
        return self._tool.strict and bool(unenforced)

    def branch(self, branch: Branch) -> str:
        kind, quote = branch["type"], literal(self._notation.quote)
        if kind in ("boolean", "null"):
            return one_of(map(literal, constants(branch))) or ""
        if "enum" in branch and kind not in ("number", "integer"):
            return one_of(map(self._exactly, branch["enum"])) or ""
        if kind == "string":
            return self._string(branch, quote)
        if kind == "object":
            keys = (literal, _BARE_KEY) if quote else (self._exactly, _QUOTED)
            return f'"{{" {self.members(branch, *keys)} "}}"'
        return super().branch(branch)

    def _string(self, branch: Branch, quote: str) -> str:
        tool = self._tool
        if tool.text and (tool.text.is_recursive or not quote):
            return tool.text.quoted
        return self._writer.lazy(f"{quote} {raw_text(branch, quote, tool)}" if quote else _QUOTED)

    def _exactly(self, value: Any) -> str:
        spellings = [self._notation.spell_value(value)]
        spellings += [] if self._notation.quote else [repr(value)]
        return one_of(map(literal, spellings)) or ""


# name="value", count=2, as in a call in Python. Values may be JSON too.
PYTHON = Notation("=", ")")
