"""Decodes the form that a reply is held to, under whichever of many fields it came."""

from typing import Any

from gateway.constraints.answer import ANY_OBJECT, OutputFormat
from gateway.errors import GatewayError
from schemas.openai.constraints import ConstraintFields, NamedSchema


def decode_output(body: ConstraintFields) -> OutputFormat | None:
    if body.model_fields_set.isdisjoint(ConstraintFields.model_fields):
        return None
    asked = [each for each in _candidates(body) if each[2] is not None]
    if len(asked) > 1:
        message = f"`{asked[0][0]}` and `{asked[1][0]}` both constrain the reply. Send only one."
        raise GatewayError(message, param=asked[1][0])
    if not asked:
        return None
    [(param, kind, value)] = asked
    about = body.response_format.json_schema or NamedSchema.model_validate({})
    return OutputFormat(kind, value, param, about.name, about.description, about.strict)


def _candidates(body: ConstraintFields) -> list[tuple[str, Any, Any]]:
    form, nested = body.response_format, body.structured_outputs
    named = form.json_schema if form.type == "json_schema" else None
    schema = named.schema_ if named else form.schema_
    schema = ANY_OBJECT if schema is None else schema
    return [
        ("response_format", "json", None if form.type == "text" else schema),
        ("guided_json", "json", body.guided_json),
        ("json_schema", "json", body.json_schema),
        ("guided_regex", "regex", body.guided_regex),
        ("guided_choice", "choice", body.guided_choice),
        ("grammar", "grammar", body.grammar or None),
        ("guided_grammar", "grammar", body.guided_grammar or None),
        ("structured_outputs.json", "json", nested.json_),
        ("structured_outputs.json_object", "json", ANY_OBJECT if nested.json_object else None),
        ("structured_outputs.regex", "regex", nested.regex),
        ("structured_outputs.choice", "choice", nested.choice),
        ("structured_outputs.grammar", "grammar", nested.grammar),
    ]
