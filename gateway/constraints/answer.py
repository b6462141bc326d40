"""The constraint that a request puts on its reply's text, under whichever field it came."""

import json
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark
from pydantic_core import from_json

from gateway.constraints.builder import Constraint, GrammarBuilder, literal
from gateway.errors import APIError
from schemas.openai.constraints import ConstraintFields

_ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True)
class Answer:
    param: str
    # The Lark expression that matches it.
    rule: str
    # What to tell the model.
    instruction: str | None = None


def text_constraint(body: ConstraintFields) -> Constraint | None:
    """For a reply that is nothing but the answer."""
    builder = GrammarBuilder()
    answer = read_answer(body, builder)
    return builder.build(answer.rule, answer.param) if answer else None


def read_answer(body: ConstraintFields, builder: GrammarBuilder) -> Answer | None:
    asked = [each for each in _candidates(body) if each[2] is not None]
    if len(asked) > 1:
        message = f"`{asked[0][0]}` and `{asked[1][0]}` both constrain the reply. Send only one."
        raise APIError(message, param=asked[1][0])
    if not asked:
        return None
    [(param, kind, value)] = asked
    if kind == "json":
        return _json_answer(body, builder, param, value)
    if kind == "regex":
        # As in Python and JSON Schema, \d is what people mean by a digit.
        lark = f"start: /{regex_to_lark(value, 'dw')}/"
    elif kind == "choice":
        lark = f"start: CHOICE\nCHOICE: {' | '.join(literal(each) or '/(?:)/' for each in value)}"
    else:
        lark = _to_lark(value, param)
    return Answer(param, builder.include({"lark_grammar": lark}))


def _candidates(body: ConstraintFields) -> list[tuple[str, str, Any]]:
    form, nested = body.response_format, body.structured_outputs
    schema = (
        form.json_schema.schema_
        if form.json_schema and form.type == "json_schema"
        else form.schema_
    )
    return [
        ("response_format", "json", None if form.type == "text" else _or_any_object(schema)),
        ("guided_json", "json", body.guided_json),
        ("json_schema", "json", body.json_schema),
        ("guided_regex", "regex", body.guided_regex),
        ("guided_choice", "choice", body.guided_choice),
        ("grammar", "grammar", body.grammar or None),
        ("guided_grammar", "grammar", body.guided_grammar or None),
        ("structured_outputs.json", "json", nested.json_),
        ("structured_outputs.json_object", "json", _ANY_OBJECT if nested.json_object else None),
        ("structured_outputs.regex", "regex", nested.regex),
        ("structured_outputs.choice", "choice", nested.choice),
        ("structured_outputs.grammar", "grammar", nested.grammar),
    ]


def _or_any_object(schema: Any) -> Any:
    return _ANY_OBJECT if schema is None else schema


def _json_answer(
    body: ConstraintFields, builder: GrammarBuilder, param: str, schema: Any
) -> Answer:
    if isinstance(schema, str):
        try:
            schema = from_json(schema, allow_inf_nan=False)
        except ValueError as error:
            raise APIError(f"`{param}` is not valid JSON: {error}.", param=param) from error
    details = body.response_format.json_schema
    rule = builder.json(builder.read_schema(schema, param, strict=bool(details and details.strict)))
    if schema == _ANY_OBJECT:
        return Answer(param, rule, "Give your answer as a JSON object.")
    purpose = f"{details.description}\n" if details and details.description else ""
    spelled = json.dumps(schema, ensure_ascii=False)
    return Answer(
        param, rule, f"{purpose}Give your answer as JSON that fits this schema:\n{spelled}"
    )


def _to_lark(grammar: str, param: str) -> str:
    try:
        return str(any_to_lark(grammar.removeprefix("\ufeff").replace("\r\n", "\n")))
    except Exception as error:  # The converter raises plain exceptions.
        message = f"`{param}` is neither Lark nor valid GBNF: {str(error)[:300]}"
        raise APIError(message, param=param, code="invalid_grammar") from error
