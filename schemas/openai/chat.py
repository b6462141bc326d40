"""POST /v1/chat/completions"""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from schemas.common import Detail, Items, Omitted, RequestModel, expecting, refusal
from schemas.openai.constraints import ConstraintFields
from schemas.openai.generation import GenerationReply, GenerationRequest
from schemas.openai.thinking import ReasoningCut, ThinkingFields
from schemas.openai.tools import (
    CalledFunction,
    CustomCallDelta,
    FunctionDelta,
    FunctionOrCustom,
    ReplyCustomCall,
    ReplyToolCall,
    ToolCallDelta,
    ToolFields,
)
from schemas.sampling import MAX_TOP_LOGPROBS, OptionalLimit

MAX_MESSAGES = 10_000
# Parts or tool calls, in one message.
MAX_PARTS = 10_000

ChatFinishReason = Literal["stop", "length", "tool_calls", "function_call", "content_filter"]

_NO_AUDIO = "a chat here neither hears nor speaks"


class TextPart(RequestModel):
    kinds: ClassVar[tuple[str, ...]] = ("text", "refusal")

    type: Literal["text", "refusal"]
    text: str = ""
    refusal: str = ""

    @model_validator(mode="before")
    @classmethod
    def _is_known(cls, part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        kind = part.get("type")
        if isinstance(kind, str) and kind not in cls.kinds:
            reason = f"is not supported here. Send one of {', '.join(cls.kinds)}"
            raise refusal("type", f"A part of type {kind[:40]!r} {reason}")
        if isinstance(kind, str) and part.get(kind) is None:
            raise refusal(kind, "Field required", "missing_required_parameter")
        return part


class ImageUrl(RequestModel):
    url: str = Field(description="A data URL, or an http or https address.")
    detail: Detail = "auto"


class ContentPart(TextPart):
    kinds: ClassVar[tuple[str, ...]] = (*TextPart.kinds, "image_url")

    type: Literal["text", "refusal", "image_url"]  # type: ignore[assignment]
    image_url: ImageUrl | None = None

    @field_validator("image_url", mode="before", json_schema_input_type=ImageUrl | str | None)
    @classmethod
    def _from_a_bare_url(cls, given: Any) -> Any:
        return {"url": given} if isinstance(given, str) else given


class FunctionCall(RequestModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class CustomCall(RequestModel):
    name: str
    input: str = ""


class ToolCall(FunctionOrCustom):
    id: str | None = None
    function: FunctionCall | None = None
    custom: CustomCall | None = None


class Message(RequestModel):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {"audio": (_NO_AUDIO,)}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[Items[ContentPart], Field(max_length=MAX_PARTS)] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = Field(None, description="vLLM's name for `reasoning_content`.")
    tool_calls: Items[ToolCall] = Field([], max_length=MAX_PARTS)
    function_call: FunctionCall | None = None
    tool_call_id: str | None = None

    @field_validator(
        "content", mode="before", json_schema_input_type=str | list[ContentPart] | None
    )
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        if not isinstance(content, str | list):
            raise ValueError("Input should be a string or a list of parts")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @field_validator("reasoning", mode="before")
    @classmethod
    def _only_as_text(cls, reasoning: Any) -> Any:
        """Some clients keep an object of their own under this name."""
        return reasoning if isinstance(reasoning, str) else None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role in ("system", "developer", "user"):
            raise refusal("content", "Field required", "missing_required_parameter")
        return self


class Prediction(RequestModel):
    type: Literal["content"] = "content"
    content: Annotated[str | Items[TextPart], expecting("a string or a list of text parts")] = ""

    @property
    def text(self) -> str:
        content = self.content
        return content if isinstance(content, str) else "".join(part.text for part in content)


class ChatPrompt(ToolFields, ConstraintFields):
    """The fields that go into a chat's prompt."""

    messages: Items[Message] = Field(max_length=MAX_MESSAGES)
    reasoning_effort: str | None = Field(None, description="Sets the model's own switch.")
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = Field(False, description="Go on with the assistant's message.")
    add_generation_prompt: bool = Field(
        True, description="Open a new turn. False by default with `continue_final_message`."
    )


class ChatRequest(GenerationRequest, ChatPrompt, ThinkingFields):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "audio": (_NO_AUDIO,),
        "modalities": (_NO_AUDIO, ["text"]),
        "web_search_options": ("this server does not search the web",),
        "moderation": ("this server has no moderation model",),
    }

    max_completion_tokens: OptionalLimit = Field(None, description="Wins over `max_tokens`.")
    prediction: Prediction | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    @model_validator(mode="after")
    def _reconcile(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise refusal("top_logprobs", "Set `logprobs` to true as well", "invalid_value")
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        return self


# A reply can have millions of these, and a dataclass is a quarter of a model's size.
@dataclass(slots=True)
class TopLogprob:
    token: str
    logprob: float
    bytes: list[int]


@dataclass(slots=True)
class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(BaseModel):
    content: list[TokenLogprob]
    refusal: None = None


class ReplyMessage(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str | None
    refusal: None = None
    annotations: list[Any] = []
    reasoning_content: Omitted[str] = None
    tool_calls: Omitted[list[ReplyToolCall | ReplyCustomCall]] = None
    function_call: Omitted[CalledFunction] = None


class ChatChoice(BaseModel):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: ChatFinishReason
    reasoning_cut: Omitted[ReasoningCut] = None


class ChatCompletion(GenerationReply):
    object: Literal["chat.completion"] = "chat.completion"
    choices: list[ChatChoice]


class ChatDelta(BaseModel):
    role: Omitted[Literal["assistant"]] = None
    content: Omitted[str] = None
    reasoning_content: Omitted[str] = None
    tool_calls: Omitted[list[ToolCallDelta | CustomCallDelta]] = None
    function_call: Omitted[FunctionDelta] = None


class ChunkChoice(BaseModel):
    index: int
    delta: ChatDelta
    logprobs: ChatLogprobs | None = None
    finish_reason: ChatFinishReason | None = None
    reasoning_cut: Omitted[ReasoningCut] = None


class ChatChunk(GenerationReply):
    object: Literal["chat.completion.chunk"] = "chat.completion.chunk"
    choices: list[ChunkChoice]
