"""The blocks that a request's messages are made of."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from schemas.anthropic.tools import ChangedTool
from schemas.common import Items, RequestModel, refusal
from schemas.openai.chat import MAX_PARTS

_REQUIRED = {
    "text": ("text",),
    "tool_use": ("name",),
    "tool_result": ("tool_use_id",),
    "tool_reference": ("tool_name",),
    "document": ("source",),
    "image": ("source",),
}


def _as_blocks(content: Any) -> Any:
    """A string is short for one text block. The result of a server's tool may be a bare block."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [content] if isinstance(content, dict) else content


_AS_BLOCKS = BeforeValidator(_as_blocks)
_LIMIT = Field(max_length=MAX_PARTS)


class DocumentSource(RequestModel):
    """Of a document or an image."""

    type: str
    data: str = ""
    url: str = ""
    file_id: str = ""
    content: Annotated[Items["Block"], _LIMIT, _AS_BLOCKS] = []


class Block(RequestModel):
    """Its `type` says which of the other fields count."""

    type: str
    text: str = ""
    thinking: str = ""
    signature: str = ""
    # Of a call.
    id: str | None = None
    name: str = ""
    input: dict[str, Any] = {}
    # Of a call's result.
    tool_use_id: str = ""
    content: Annotated[Items["Block"], _LIMIT, _AS_BLOCKS] = []
    is_error: bool = False
    # Of a reference to a tool, and of an addition or a removal.
    tool_name: str = ""
    tool: ChangedTool | None = None
    # Of a document, an image or a search result.
    source: DocumentSource | str = ""
    title: str = ""
    context: str = ""

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        for name in set(_REQUIRED.get(self.type, ())) - self.model_fields_set:
            raise refusal(name, "Field required", "missing_required_parameter")
        return self


Content = Annotated[Items[Block], _LIMIT, _AS_BLOCKS]
