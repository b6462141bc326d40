"""POST /v1/decisions/fields"""

from typing import Any

from fastapi import Response

from gateway.constraints import budget
from gateway.http.routing import CurrentAccount, CurrentAccounts, CurrentAttempt, Router
from gateway.inference.decisions.fields import read_fields
from schemas.console import DecisionField, DecisionFields, FieldOption, FieldsRequest

router = Router("any key")


@router.post("/v1/decisions/fields", response_model=DecisionFields)
async def list_fields(
    body: FieldsRequest, attempt: CurrentAttempt, account: CurrentAccount, accounts: CurrentAccounts
) -> Response:
    """The questions that a decision reads in a schema, with its references followed."""
    async with accounts.admitted(account):
        text = await attempt.prepare(lambda: _described(body.schema_), is_simple=False)
    return Response(text, media_type="application/json")


def _described(schema: dict[str, Any]) -> str:
    purpose, questions = read_fields(schema)
    fields = [
        DecisionField(
            name=each.name,
            description=each.text,
            options=[FieldOption(**option._asdict()) for option in each.options],
        )
        for each in budget.each(questions)
    ]
    return DecisionFields(description=purpose, fields=fields).model_dump_json()
