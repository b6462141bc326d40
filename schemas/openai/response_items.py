"""The items of the Responses API: as clients send them, and as they are stored and returned."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from schemas.common import Detail, ImageFields, Items, Omitted, Page, RequestModel, refusal
from schemas.openai.chat import MAX_PARTS, TokenLogprob
from schemas.openai.response_tools import AnyTools

Status = Literal["in_progress", "completed", "incomplete"]
Role = Literal["system", "developer", "user", "assistant"]
_TEXTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")
# With the fields that each needs.
_ITEMS = {
    "message": ("role",),
    "function_call": ("call_id", "name"),
    "function_call_output": ("call_id",),
    "custom_tool_call": ("call_id", "name"),
    "custom_tool_call_output": ("call_id",),
    "tool_search_call": (),
    "tool_search_output": (),
    "additional_tools": (),
    "reasoning": (),
    "compaction": ("encrypted_content",),
    "compaction_trigger": (),
    "item_reference": ("id",),
}
_MEDIA = {"input_file": "a file", "input_audio": "a recording"}


class SentPart(ImageFields):
    type: str = "input_text"
    text: str = ""
    refusal: str = ""

    @model_validator(mode="after")
    def _is_known(self) -> Self:
        if self.type not in (*_TEXTS, "input_image"):
            reason = "is not supported, as the models here read only text and images"
            raise refusal("type", f"A part of type {self.type[:40]!r} {reason}")
        return self


SentParts = Annotated[Items[SentPart], Field(max_length=MAX_PARTS)]


def _as_note(part: Any) -> Any:
    """An agent sends a tool's result with every later turn, so a refusal would end its work."""
    if isinstance(part, dict) and (medium := _MEDIA.get(str(part.get("type")))):
        return {"text": f"[The tool returned {medium}, which this model cannot read.]"}
    return part


class SentItem(RequestModel):
    type: str = "message"
    id: str | None = Field(None, max_length=200)
    role: Role | None = None
    content: SentParts = []
    summary: SentParts = []
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str = "{}"
    input: str = ""
    output: SentParts = []
    tools: AnyTools = []
    encrypted_content: str = ""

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
        if kind == "tool_search_call":
            item = item | {"arguments": json.dumps(item.get("arguments"), ensure_ascii=False)}
        if isinstance(output := item.get("output"), list) and len(output) <= MAX_PARTS:
            item = item | {"output": list(map(_as_note, output))}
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


class InputImage(BaseModel):
    type: Literal["input_image"] = "input_image"
    image_url: str | None = None
    file_id: str | None = None
    detail: Detail = "auto"


# A list only if it has an image.
ToolOutput = str | list[Text | InputImage]


class MessageItem(BaseModel):
    type: Literal["message"] = "message"
    id: str
    role: Role = "assistant"
    status: Status = "completed"
    content: list[Text | InputImage] = []


class ReasoningItem(BaseModel):
    type: Literal["reasoning"] = "reasoning"
    id: str
    summary: list[Text] = []
    content: list[Text] = []
    encrypted_content: Omitted[str] = None


class CallItem(BaseModel):
    type: Literal["function_call"] = "function_call"
    id: str
    status: Status = "completed"
    call_id: str
    name: str
    namespace: Omitted[str] = None
    arguments: str = ""


class CallOutputItem(BaseModel):
    type: Literal["function_call_output"] = "function_call_output"
    id: str
    status: Status = "completed"
    call_id: str
    output: ToolOutput


class CustomCallItem(BaseModel):
    type: Literal["custom_tool_call"] = "custom_tool_call"
    id: str
    status: Status = "completed"
    call_id: str
    name: str
    namespace: Omitted[str] = None
    input: str = ""


class CustomOutputItem(BaseModel):
    type: Literal["custom_tool_call_output"] = "custom_tool_call_output"
    id: str
    status: Status = "completed"
    call_id: str
    output: ToolOutput


class SearchCallItem(BaseModel):
    type: Literal["tool_search_call"] = "tool_search_call"
    id: str
    status: Status = "completed"
    call_id: str
    execution: Literal["client"] = "client"
    arguments: Any = {}


class SearchOutputItem(BaseModel):
    type: Literal["tool_search_output"] = "tool_search_output"
    id: str
    status: Status = "completed"
    call_id: str
    execution: Literal["client"] = "client"
    tools: AnyTools = []


class ToolsItem(BaseModel):
    type: Literal["additional_tools"] = "additional_tools"
    id: str
    role: Literal["developer"] = "developer"
    tools: AnyTools = []


class CompactionItem(BaseModel):
    type: Literal["compaction"] = "compaction"
    id: str
    encrypted_content: str = Field("", description="A summary, encoded and not encrypted.")


Call = CallItem | CustomCallItem | SearchCallItem
Output = CallOutputItem | CustomOutputItem | SearchOutputItem
Item = Annotated[
    MessageItem | ReasoningItem | Call | Output | ToolsItem | CompactionItem,
    Field(discriminator="type"),
]


class ItemPage(Page[Item]):
    pass
