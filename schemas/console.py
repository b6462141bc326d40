"""GET /v1/connect and POST /v1/decisions/fields, which the console's pages are made from."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from schemas.common import RequestModel


class ClientSetup(BaseModel):
    title: str
    kind: Literal["sdk", "agent"]
    install: str | None = Field(None, description="The command that installs the client.")
    code: str = Field(description="It reads any key from HEARTHGATE_API_KEY.")
    warning: str | None = None


class ClientSetupList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ClientSetup]


class FieldsRequest(RequestModel):
    schema_: dict[str, Any] = Field(alias="schema")


class FieldOption(BaseModel):
    value: Any
    description: str


class DecisionField(BaseModel):
    name: str | None
    description: str
    options: list[FieldOption]


class DecisionFields(BaseModel):
    description: str
    fields: list[DecisionField]
