"""The items of the Responses API: as clients send them, and as they are stored and returned."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from schemas.common import Items, Omitted, RequestModel, refusal
from schemas.openai.chat import MAX_PARTS, TokenLogprob

Status = Literal["in_progress", "completed", "incomplete"]
Role = Literal["system", "developer", "user", "assistant"]
_PARTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")
# With the fields that each needs.
_ITEMS = {
    "message": ("role",),
    "function_call": ("call_id", "name"),
    "function_call_output": ("call_id",),
    "reasoning": (),
    "item_reference": ("id",),
}


class SentPart(RequestModel):
    type: str = "input_text"
    text: str = ""
    refusal: str = ""

    @model_validator(mode="after")
    def _is_text(self) -> Self:
        if self.type not in _PARTS:
            reason = "is not supported, as the models here read only text"
            raise refusal("type", f"A part of type {self.type[:40]!r} {reason}")
        return self


SentParts = Annotated[Items[SentPart], Field(max_length=MAX_PARTS)]


class SentItem(RequestModel):
    type: str = "message"
    id: str | None = Field(None, max_length=200)
    role: Role | None = None
    content: SentParts = []
    summary: SentParts = []
    call_id: str | None = None
    name: str | None = None
    arguments: str = "{}"
    output: SentParts = []

    @model_validator(mode="before")
    @classmethod
    def _is_known(cls, item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        kind = item.get("type") or (
            "item_reference" if item.keys() <= {"id", "type"} else "message"
        )
        if not isinstance(kind, str) or kind not in _ITEMS:
            raise refusal("type", f"An item of type {str(kind)[:40]!r} is not supported")
        for name in _ITEMS[kind]:
            if item.get(name) is None:
                raise refusal(name, "Field required", "missing_required_parameter")
        return item | {"type": kind}

    @field_validator(
        "content", "output", mode="before", json_schema_input_type=str | list[SentPart]
    )
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"text": content}] if isinstance(content, str) else content


class Text(BaseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str = ""
    annotations: Omitted[list[Any]] = None
    logprobs: Omitted[list[TokenLogprob]] = None


class MessageItem(BaseModel):
    type: Literal["message"] = "message"
    id: str
    role: Role = "assistant"
    status: Status = "completed"
    content: list[Text] = []


class ReasoningItem(BaseModel):
    type: Literal["reasoning"] = "reasoning"
    id: str
    summary: list[Text] = []
    content: list[Text] = []


class CallItem(BaseModel):
    type: Literal["function_call"] = "function_call"
    id: str
    status: Status = "completed"
    call_id: str
    name: str
    arguments: str = ""


class CallOutputItem(BaseModel):
    type: Literal["function_call_output"] = "function_call_output"
    id: str
    status: Status = "completed"
    call_id: str
    output: str


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | CallOutputItem, Field(discriminator="type")
]
