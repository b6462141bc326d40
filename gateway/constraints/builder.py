"""Assembles one llguidance grammar from Lark rules and users' schemas and grammars.

What users wrote goes in as grammars of its own, which the rules refer to by name, so none of
it is ever read as a part of ours.
"""

import json
from dataclasses import dataclass
from typing import Any

from gateway.constraints.references import Schema, SchemaError
from gateway.constraints.schema import Enforceable, enforceable
from gateway.errors import GatewayError

MAX_SCHEMA_CHARACTERS = 2**20
MAX_GRAMMAR_CHARACTERS = 2**23

ANY_TEXT = "/(?s:.*)/"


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
