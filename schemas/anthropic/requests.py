"""POST /v1/messages and POST /v1/messages/count_tokens"""

from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from schemas.anthropic.blocks import Content
from schemas.anthropic.tools import ToolDefinition, ToolSelection
from schemas.common import MAX_USER_LENGTH, Items, RequestModel
from schemas.openai.chat import MAX_MESSAGES
from schemas.openai.tools import MAX_TOOLS
from schemas.sampling import MAX_STOP_LENGTH, MAX_STOPS, TokenLimit


class Turn(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: Content = []
    clear_at: str = Field("never", description="`next_user_message` ends a system turn there.")


class ThinkingConfig(RequestModel):
    type: str = Field("enabled", description="Any but `disabled` lets the model think.")
    budget_tokens: TokenLimit | None = None
    display: str = Field("summarized", description="`omitted` leaves the thought's text out.")


class JSONFormat(RequestModel):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(RequestModel):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: JSONFormat | None = None


class RequestMetadata(RequestModel):
    user_id: str = Field("", max_length=MAX_USER_LENGTH)


class MessagesPrompt(RequestModel):
    """The fields that go into the prompt."""

    model: str
    messages: Items[Turn] = Field(max_length=MAX_MESSAGES)
    system: Content = []
    tools: Items[ToolDefinition] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolSelection = ToolSelection()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: JSONFormat | None = Field(None, description="Now `output_config.format`.")

    @field_validator("tools")
    @classmethod
    def _check_names(cls, tools: list[ToolDefinition]) -> list[ToolDefinition]:
        for name, count in Counter(tool.name for tool in tools if tool.name).items():
            if count > 1:
                raise ValueError(f"Two are named {name!r}")
        return tools


class MessagesRequest(MessagesPrompt):
    max_tokens: TokenLimit = Field(description="It may be more than the context has room for.")
    stop_sequences: Items[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]] = Field(
        [], max_length=MAX_STOPS
    )
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    metadata: RequestMetadata = RequestMetadata()
    stream: bool = False
