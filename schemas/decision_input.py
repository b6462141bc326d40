"""What a decision is about: a text, or a conversation's items, which may have images."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from schemas.common import ImageFields, Items, RequestModel, refusal

MAX_ITEMS = 10_000

# The fields that each type of part, and of item, cannot do without.
_PART_FIELDS = {
    "input_text": ["text"],
    "output_text": ["text"],
    "refusal": ["refusal"],
    "input_json": [],
    "input_image": [],
}
_ITEM_FIELDS = {
    "message": ["role", "content"],
    "function_call": ["call_id", "name", "arguments"],
    "custom_tool_call": ["call_id", "name", "input"],
    "function_call_output": ["call_id", "output"],
    "custom_tool_call_output": ["call_id", "output"],
}


def require(model: RequestModel, names: list[str]) -> None:
    for name in names:
        if name not in model.model_fields_set:
            raise refusal(name, "Field required", "missing_required_parameter")


class Part(ImageFields):
    type: Literal["input_text", "output_text", "refusal", "input_json", "input_image"]
    text: str = ""
    refusal: str = ""
    data: dict[str, Any] | Items[dict[str, Any]] = []

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        require(self, _PART_FIELDS[self.type])
        return self


def _as_parts(value: Any) -> Any:
    return [{"type": "input_text", "text": value}] if isinstance(value, str) else value


Parts = Annotated[Items[Part], BeforeValidator(_as_parts, json_schema_input_type=str | list[Part])]


def _without_images(parts: list[Part]) -> list[Part]:
    if any(part.type == "input_image" for part in parts):
        raise ValueError("Images belong in `input`")
    return parts


TextParts = Annotated[Parts, AfterValidator(_without_images)]


def text_of(parts: list[Part]) -> str:
    return "\n".join(
        json.dumps(part.data, ensure_ascii=False)
        if part.type == "input_json"
        else part.text + part.refusal
        for part in parts
    )


class Item(RequestModel):
    type: Literal[
        "message",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
    ] = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: Parts = []
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    input: str = ""
    output: Parts = []

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        require(self, _ITEM_FIELDS[self.type])
        return self


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


Input = Annotated[
    Items[Item],
    Field(max_length=MAX_ITEMS),
    BeforeValidator(_as_items, json_schema_input_type=str | list[Item]),
]
