"""POST /api/chat and /api/generate"""

from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, Field, StrictBool

from schemas.common import Dropped, Items, Omitted, TokenIds, expecting
from schemas.ollama.common import ModelRequest, OllamaModel
from schemas.openai.chat import MAX_MESSAGES, MAX_PARTS
from schemas.openai.tools import MAX_TOOLS, Function
from schemas.sampling import MAX_TOP_LOGPROBS, Stops

_ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)

Format = Annotated[
    Annotated[Literal["json"], _ANY_CASE] | dict[str, Any], expecting('"json" or a JSON Schema')
]
Images = Annotated[
    Items[str], Field(max_length=MAX_PARTS, description="In base64. They come before the text.")
]
Think = Annotated[
    StrictBool | Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"],
    expecting('true, false, "low", "medium", "high" or "max"'),
]


class Options(OllamaModel):
    """Those for loading a model, such as `num_ctx`, are ignored: its settings decide."""

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "typical_p": ("this server has no typical sampling", 1)
    }

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = Field(None, description="0 turns the penalties off.")
    num_predict: int = Field(-1, description="0 or less is no limit.")
    seed: int | None = None
    stop: Stops = []


class GenerationRequest(ModelRequest):
    stream: bool = True
    format: Format | None = None
    options: Options = Options()
    think: Think | None = None
    truncate: bool = Field(False, description="Drop the oldest turns if they do not fit.")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)


class PastFunction(OllamaModel):
    name: str
    arguments: Annotated[dict[str, Any] | str, expecting("an object")] = {}


class PastCall(OllamaModel):
    id: str | None = None
    function: PastFunction


class PastMessage(OllamaModel):
    # Continue sends a thought back as a message of its own.
    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool", "thinking"], _ANY_CASE
    ]
    content: str = ""
    images: Images = []
    thinking: str | None = None
    tool_calls: Items[PastCall] = Field([], max_length=MAX_PARTS)
    tool_name: str | None = None
    tool_call_id: str | None = None


class OfferedTool(OllamaModel):
    function: Function


class OllamaChatRequest(GenerationRequest):
    messages: Items[PastMessage] = Field(
        [], max_length=MAX_MESSAGES, description="With none, the model is only loaded."
    )
    tools: Items[OfferedTool] = Field([], max_length=MAX_TOOLS)


class GenerateRequest(GenerationRequest):
    prompt: str = Field("", description="With none, the model is only loaded.")
    images: Images = []
    suffix: str = ""
    system: str = ""
    template: str = Field("", description="Only {{ .Prompt }}, which is the same as `raw`.")
    context: TokenIds = Field([], description="From the reply before.")
    raw: bool = False


class Alternative(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class Logprob(Alternative):
    top_logprobs: Omitted[list[Alternative]] = None


class WholeFunction(BaseModel):
    index: int
    name: str
    arguments: dict[str, Any]


class WholeCall(BaseModel):
    id: str
    function: WholeFunction


class ModelMessage(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str = ""
    thinking: Omitted[str] = None
    tool_calls: Omitted[list[WholeCall]] = None


class Line(BaseModel):
    """A whole reply, or one line of a stream. The last line has the totals, in nanoseconds."""

    model: str
    created_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    done: bool = False
    done_reason: Omitted[Literal["stop", "length", "content_filter", "load", "unload"]] = None
    total_duration: Omitted[int] = None
    load_duration: Omitted[int] = None
    prompt_eval_count: Omitted[int] = None
    prompt_eval_duration: Omitted[int] = None
    eval_count: Omitted[int] = None
    eval_duration: Omitted[int] = None
    dropped: Omitted[Dropped] = None
    logprobs: Omitted[list[Logprob]] = None


class ChatLine(Line):
    message: ModelMessage


class GenerateLine(Line):
    response: str
    thinking: Omitted[str] = None
    context: Omitted[list[int]] = None
