"""Assembles one llguidance grammar from Lark rules and users' schemas and grammars.

What users wrote goes in as grammars of its own, which the rules refer to by name, so none of
it is ever read as a part of ours.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gateway.constraints import budget
from gateway.constraints.enforceable import Enforceable
from gateway.constraints.flaws import Report
from gateway.constraints.lark import ANY_TEXT as ANY_TEXT
from gateway.constraints.lark import literal as literal
from gateway.constraints.references import Schema, SchemaError
from gateway.constraints.schema import MAX_GRAMMAR_CHARACTERS, enforceable
from gateway.constraints.trial import Trials
from gateway.constraints.unordered import UnorderedJson
from gateway.errors import GatewayError

# A parametric rule of llguidance remembers this many bits.
_BITS = 64


@dataclass(frozen=True)
class Constraint:
    source: str
    # The field to blame if it does not compile.
    param: str
    unenforced: frozenset[str]


class GrammarBuilder:
    def __init__(self) -> None:
        self._unenforced: set[str] = set()
        self._rules: list[str] = []
        # The name of each included grammar, by its text.
        self._grammars: dict[str, str] = {}
        self._size = self._names = 0
        self.trials = Trials()

    def declare(self, kind: str = "r") -> str:
        """A name for a rule that `define` will give a body, so that the body can use it."""
        self._names += 1
        return f"{kind}{self._names}"

    def define(self, name: str, body: str) -> None:
        self._rules.append(f"{name}: {body}")
        self._count(self._rules[-1])

    def rule(self, body: str, *, lazy: bool = False) -> str:
        """A lazy rule is one lexeme that ends as early as it can."""
        name = self.declare()
        self.define(f"{name}[lazy]" if lazy else name, body)
        return name

    def terminal(self, body: str) -> str:
        name = self.declare("T")
        self.define(name, body)
        return name

    def any_order(
        self, required: Sequence[str], optional: Sequence[str], separator: str = "", other: str = ""
    ) -> str:
        """Each of `required` once, and each of `optional` at most once, in any order.

        All are Lark expressions, and no member may match empty text. `separator` stands between
        members, and `other` may come any number of times. The result may match empty text.

        A bit records each member that has been written. Past 64 members, the remaining optional
        ones may repeat, and the remaining required ones keep their order among themselves.
        """
        if not (required or optional):
            return other and self.rule(f"(({other}) ({separator} ({other}))*)?")
        width = len(required).bit_length() if len(required) > _BITS else 0
        flagged = [*required, *optional][: _BITS - width]
        counted, counter = required[len(flagged) :], f"[{_BITS - width}:{_BITS}]"
        free = [*optional[max(0, len(flagged) - len(required)) :], *filter(None, [other])]
        # Each member, what it records, and when it may come.
        steps = [
            *((each, f"set_bit({i})", f"bit_clear({i})") for i, each in enumerate(flagged)),
            *((each, f"incr({counter})", f"eq({counter}, {i})") for i, each in enumerate(counted)),
            *((each, "_", "true") for each in free),
        ]
        needed = min(len(required), len(flagged))
        whole = f"is_ones([0:{needed}])" if required else "true"
        whole = f"and({whole}, eq({counter}, {len(counted)}))" if counted else whole
        # A separator after the last member would lead nowhere.
        more = "true" if free else f"not(and({whole}, is_ones([0:{len(flagged)}])))"
        members = [self.rule(member) for member, _, _ in steps]
        member, rest = self.declare(), self.declare()
        options = [
            f"{name} {rest}::{record} %if {condition}"
            for name, (_, record, condition) in zip(members, steps, strict=True)
        ]
        self.define(f"{member}::_", " | ".join(options))
        self.define(f"{rest}::_", f'"" %if {whole} | {separator} {member}::_ %if {more}')
        return self.rule(f"{member}::0" if required else f"({member}::0)?")

    def include(self, grammar: dict[str, Any]) -> str:
        budget.check()
        if (text := json.dumps(grammar)) not in self._grammars:
            self._grammars[text] = self.declare("g")
            self._count(text)
        return f"@{self._grammars[text]}"

    def json(self, schema: Enforceable, part: Schema | None = None) -> str:
        """A tool's arguments, or a part of them, with each object's keys in any order."""
        try:
            return UnorderedJson(schema, self).rule(schema.root if part is None else part)
        except SchemaError as error:
            raise _invalid("tools", error) from error

    def ordered_json(self, schema: Enforceable, part: Schema | None = None) -> str:
        return self.include({"json_schema": schema.document(part)})

    def read_schema(self, schema: Schema, param: str, strict: bool) -> Enforceable:
        """An answer's schema, which is refused if it has a flaw."""
        return self._read(schema, param, strict, _refuse, is_tool=False)

    def read_parameters(self, schema: Any, param: str, strict: bool) -> Enforceable:
        """A tool's schema. Unless it is strict, a flawed keyword is merely not enforced."""
        report: Report = _refuse if strict else lambda keyword, _: self._unenforced.add(keyword)
        return self._read(schema, param, strict, report, is_tool=True)

    def _read(
        self, schema: Any, param: str, strict: bool, report: Report, *, is_tool: bool
    ) -> Enforceable:
        try:
            result = enforceable(schema, self.trials, report, is_tool=is_tool)
        except SchemaError as error:
            raise _invalid(param, error) from error
        self.leave_unenforced(result.unenforced, param, strict)
        return result

    def leave_unenforced(self, keywords: frozenset[str], param: str, strict: bool) -> None:
        if keywords and strict:
            names = ", ".join(f"`{keyword}`" for keyword in sorted(keywords))
            message = (
                f"`{param}` uses {names} in a way that cannot be enforced. Remove that, or turn "
                "`strict` off to have the rest enforced."
            )
            raise GatewayError(message, param=param, code="invalid_json_schema")
        self._unenforced |= keywords

    def build(self, start: str, param: str) -> Constraint:
        main = json.dumps({"lark_grammar": "\n".join([f"start: {start}", *self._rules])})
        named = (f'{{"name": "{name}", {text[1:]}' for text, name in self._grammars.items())
        source = f'{{"grammars": [{", ".join([main, *named])}]}}'
        try:
            # An ordinary error is left to the worker, which knows the model's own tokens.
            self.trials.error_in(source)
        except SchemaError as error:
            message = f"`{param}` cannot be enforced: {error}."
            raise GatewayError(message, param=param, code="invalid_grammar") from error
        return Constraint(source, param, frozenset(self._unenforced))

    def _count(self, text: str) -> None:
        budget.check()
        self._size += len(text)
        if self._size > MAX_GRAMMAR_CHARACTERS:
            raise GatewayError(
                f"The schemas make a grammar of over {MAX_GRAMMAR_CHARACTERS} characters."
            )


def _refuse(_: str, reason: str) -> None:
    raise SchemaError(reason)


def _invalid(param: str, error: SchemaError) -> GatewayError:
    message = f"`{param}` has an invalid schema: {error}."
    return GatewayError(message, param=param, code="invalid_json_schema")
