"""Assembles one llguidance grammar from Lark rules and users' schemas and grammars.

What users wrote goes in as grammars of its own, which the rules refer to by name, so none of
it is ever read as a part of ours.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gateway.constraints import budget
from gateway.constraints.references import Schema, SchemaError
from gateway.constraints.schema import Enforceable, enforceable
from gateway.errors import GatewayError

MAX_SCHEMA_CHARACTERS = 2**20
MAX_GRAMMAR_CHARACTERS = 2**23

ANY_TEXT = "/(?s:.*)/"
# A parametric rule of llguidance remembers this many bits.
_BITS = 64


def literal(text: str) -> str:
    """Lark has no empty string, but a rule may simply have nothing there."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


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
        self._grammars: list[str] = []
        self._size = 0

    def rule(self, body: str, *, lazy: bool = False) -> str:
        """A lazy rule is one lexeme that ends as early as it can."""
        name = f"r{len(self._rules)}"
        self._rules.append(f"{name}{'[lazy]' if lazy else ''}: {body}")
        return name

    def terminal(self, body: str) -> str:
        name = f"T{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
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
        if not (required or optional or other):
            return ""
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
        members = [self.rule(member) for member, _, _ in budget.each(steps)]
        member, rest = f"m{len(self._rules)}", f"n{len(self._rules)}"
        options = [
            f"{name} {rest}::{record} %if {condition}"
            for name, (_, record, condition) in zip(members, steps, strict=True)
        ]
        self._rules.append(f"{member}::_: {' | '.join(options)}")
        self._rules.append(f'{rest}::_: "" %if {whole} | {separator} {member}::_ %if {more}')
        return self.rule(f"{member}::0" if required else f"({member}::0)?")

    def include(self, grammar: dict[str, Any]) -> str:
        name = f"g{len(self._grammars)}"
        self._grammars.append(json.dumps(grammar | {"name": name}))
        self._size += len(self._grammars[-1])
        if self._size > MAX_GRAMMAR_CHARACTERS:
            raise GatewayError(
                f"The schemas make a grammar of over {MAX_GRAMMAR_CHARACTERS} characters."
            )
        return f"@{name}"

    def json(self, schema: Enforceable, part: Schema | None = None) -> str:
        return self.include({"json_schema": schema.document(part)})

    def read_schema(self, schema: Schema, param: str, strict: bool) -> Enforceable:
        try:
            if len(json.dumps(schema)) > MAX_SCHEMA_CHARACTERS:
                raise SchemaError(f"it has over {MAX_SCHEMA_CHARACTERS} characters")
            result = enforceable(schema)
        except SchemaError as error:
            message = f"`{param}` has an invalid schema: {error}."
            raise GatewayError(message, param=param, code="invalid_json_schema") from error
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
        source = f'{{"grammars": [{", ".join([main, *self._grammars])}]}}'
        return Constraint(source, param, frozenset(self._unenforced))
