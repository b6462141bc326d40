"""The form that a reply's text is held to, and its part of a grammar."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from llguidance import regex_to_lark
from pydantic_core import from_json

from gateway.constraints import budget
from gateway.constraints.builder import Constraint, GrammarBuilder, literal
from gateway.constraints.references import SchemaError
from gateway.errors import GatewayError

ANY_OBJECT = {"type": "object"}
_PARAMETRIC_RULE = re.compile(r"::\s*_(?!\w)")


@dataclass(frozen=True)
class OutputFormat:
    kind: Literal["json", "regex", "choice", "grammar"]
    # A JSON Schema or its text, a pattern, a list of strings, or a Lark or GBNF grammar.
    value: Any
    # The field of the request that it came in, for errors.
    param: str
    name: str = ""
    description: str = ""
    # Refuse a schema that cannot be enforced in full.
    strict: bool = False


@dataclass(frozen=True)
class Answer:
    param: str
    # The Lark expression that matches it.
    rule: str
    # What to tell the model.
    instruction: str | None = None


def text_constraint(output: OutputFormat) -> Constraint:
    """For a reply that is nothing but the answer."""
    builder = GrammarBuilder()
    return builder.build(read_answer(output, builder).rule, output.param)


def read_answer(output: OutputFormat, builder: GrammarBuilder) -> Answer:
    value = output.value
    if output.kind == "json":
        return _json_answer(output, builder)
    if output.kind == "regex":
        # As in Python and JSON Schema, \d is what people mean by a digit.
        lark = f"start: /{regex_to_lark(value, 'dw')}/"
    elif output.kind == "choice":
        choices = (literal(each) or "/(?:)/" for each in budget.each(value))
        lark = f"start: CHOICE\nCHOICE: {' | '.join(choices)}"
    else:
        lark = _to_lark(value, output.param, builder)
    return Answer(output.param, builder.include({"lark_grammar": lark}))


def _json_answer(output: OutputFormat, builder: GrammarBuilder) -> Answer:
    schema, param = output.value, output.param
    if isinstance(schema, str):
        try:
            schema = from_json(schema, allow_inf_nan=False)
        except ValueError as error:
            raise GatewayError(f"`{param}` is not valid JSON: {error}.", param=param) from error
    rule = builder.ordered_json(builder.read_schema(schema, param, output.strict))
    if schema == ANY_OBJECT:
        return Answer(param, rule, "Give your answer as a JSON object.")
    purpose = f"{output.description}\n" if output.description else ""
    spelled = json.dumps(schema, ensure_ascii=False)
    return Answer(
        param, rule, f"{purpose}Give your answer as JSON that fits this schema:\n{spelled}"
    )


def _to_lark(grammar: str, param: str, builder: GrammarBuilder) -> str:
    try:
        lark = builder.trials.to_lark(grammar.removeprefix("\ufeff").replace("\r\n", "\n"))
    except SchemaError as error:
        message = f"`{param}` cannot be read as Lark or GBNF: {error}"
        raise GatewayError(message, param=param, code="invalid_grammar") from error
    # One that recurs on its left never returns from the mask that reaches it, in the step loop.
    if _PARAMETRIC_RULE.search(lark):
        message = f"`{param}` has a parametric rule (`::_`), which is not supported."
        raise GatewayError(message, param=param, code="invalid_grammar")
    return lark
