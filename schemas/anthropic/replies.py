"""A message, the events of its stream, and errors. Anthropic's schema requires the nulls."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from schemas.common import Dropped, Omitted, Timings

StopReason = Literal[
    "end_turn",
    "max_tokens",
    "stop_sequence",
    "tool_use",
    "refusal",
    "model_context_window_exceeded",
]


class TextBlock(BaseModel):
    type: Literal["text"] = "text"
    text: str = ""
    citations: None = None


class ThinkingBlock(BaseModel):
    type: Literal["thinking"] = "thinking"
    thinking: str = ""
    signature: str = ""


class DirectCaller(BaseModel):
    type: Literal["direct"] = "direct"


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"] = "tool_use"
    id: str
    name: str
    input: dict[str, Any] = {}
    caller: DirectCaller = DirectCaller()


ReplyBlock = TextBlock | ThinkingBlock | ToolUseBlock


class ThinkingTokens(BaseModel):
    thinking_tokens: int = 0


class MessageUsage(BaseModel):
    input_tokens: int = Field(description="Those of the prompt that were not in the cache.")
    cache_read_input_tokens: int = 0
    cache_creation_input_tokens: int = Field(0, description="Always 0: caching costs nothing.")
    output_tokens: int = 0
    output_tokens_details: ThinkingTokens = ThinkingTokens()
    estimated: Omitted[bool] = Field(None, description="True if an upstream reported none.")
    cache_creation: None = None
    inference_geo: None = None
    server_tool_use: None = None
    service_tier: None = None


class MessageEnding(BaseModel):
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None
    stop_details: None = None
    container: None = None


class AssistantMessage(MessageEnding):
    id: str
    type: Literal["message"] = "message"
    role: Literal["assistant"] = "assistant"
    model: str
    content: list[ReplyBlock] = []
    usage: MessageUsage
    timings: Omitted[Timings] = None
    dropped: Omitted[Dropped] = None


class MessageEvent(BaseModel):
    """Its other fields depend on its type."""

    model_config = ConfigDict(extra="allow")

    type: str


class TokenCount(BaseModel):
    input_tokens: int


class AnthropicErrorDetail(BaseModel):
    type: str
    message: str


class AnthropicError(BaseModel):
    type: Literal["error"] = "error"
    error: AnthropicErrorDetail
    request_id: None = Field(None, description="The `request-id` header has it.")
