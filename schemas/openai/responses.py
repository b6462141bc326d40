"""/v1/responses"""

from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from schemas.common import (
    Dropped,
    Items,
    Metadata,
    Omitted,
    RequestModel,
    Timings,
    TokenUsage,
    UserFields,
    refusal,
)
from schemas.openai.chat import MAX_MESSAGES
from schemas.openai.constraints import JSONSchema
from schemas.openai.response_items import Item, SentItem
from schemas.openai.response_tools import AnyTools, ChosenTool, without_hosted
from schemas.openai.thinking import ReasoningCut, ThinkingFields
from schemas.sampling import MAX_TOP_LOGPROBS, GenerationOptions, OptionalLimit

LOGPROBS = "message.output_text.logprobs"
ENCRYPTED_REASONING = "reasoning.encrypted_content"


class TextFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: Omitted[str] = None
    description: Omitted[str] = None
    schema_: Omitted[JSONSchema] = Field(None, alias="schema")
    strict: Omitted[bool] = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.schema_ is None:
            raise refusal("schema", "Field required", "missing_required_parameter")
        return self


class TextOptions(RequestModel):
    format: TextFormat = TextFormat.model_validate({})
    verbosity: Omitted[str] = Field(None, description="It has no effect.")


class ReasoningOptions(RequestModel):
    effort: str | None = None
    summary: str | None = Field(None, description="Any but `none` repeats the thought there.")
    max_tokens: Omitted[OptionalLimit] = Field(None, description="The most tokens of a thought.")


class ResponseOptions(BaseModel):
    """What a response repeats of its request."""

    instructions: str | None = None
    previous_response_id: str | None = Field(None, max_length=200)
    tools: AnyTools = []
    tool_choice: Literal["auto", "none", "required"] | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    truncation: Literal["auto", "disabled"] = "disabled"
    max_output_tokens: OptionalLimit = None
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    store: bool = True
    metadata: Metadata = {}
    max_tool_calls: int | None = Field(None, description="Of hosted tools, which never run.")
    prompt_cache_key: str | None = Field(None, description="It has no effect.")


class ResponseRequest(RequestModel, ResponseOptions, UserFields):
    """Chat's further sampling fields, such as `seed`, `stop` and `top_k`, are taken too."""

    model_config = ConfigDict(extra="allow")
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "background": ("long work goes through /v1/batches here", False),
        "conversation": ("this server keeps state only through `previous_response_id`",),
        "prompt": ("this server stores no prompts",),
        "context_management": ("this server compacts only when asked, at /v1/responses/compact",),
        "moderation": ("this server has no moderation model",),
    }

    model: str
    input: Items[SentItem] = Field([], max_length=MAX_MESSAGES)
    include: Items[str] = []
    stream: bool = False

    @field_validator("input", mode="before", json_schema_input_type=str | list[SentItem])
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _without_hosted(cls, choice: Any) -> Any:
        return without_hosted(choice)


class FurtherFields(GenerationOptions, ThinkingFields):
    """Those of a chat that a response takes too, although OpenAI's does not."""

    chat_template_kwargs: dict[str, Any] = {}


class Incomplete(BaseModel):
    reason: Literal["max_output_tokens", "content_filter"]


class Failure(BaseModel):
    code: Literal["server_error"] = "server_error"
    message: str


class ModelResponse(ResponseOptions):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    completed_at: int | None = None
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"] = "in_progress"
    error: Failure | None = None
    incomplete_details: Incomplete | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    background: Literal[False] = False
    service_tier: Literal["default"] = "default"
    safety_identifier: str | None = None
    output: list[Item] = []
    usage: TokenUsage | None = None
    timings: Omitted[Timings] = None
    dropped: Omitted[Dropped] = None
    reasoning_cut: Omitted[ReasoningCut] = None


class CompactedResponse(BaseModel):
    id: str
    object: Literal["response.compaction"] = "response.compaction"
    created_at: int
    output: list[Item]
    usage: TokenUsage
    dropped: Omitted[Dropped] = None


class ResponseEvent(BaseModel):
    """Its other fields depend on its type, and are OpenAI's."""

    model_config = ConfigDict(extra="allow")

    type: str
    sequence_number: int


class InputTokens(BaseModel):
    object: Literal["response.input_tokens"] = "response.input_tokens"
    input_tokens: int
