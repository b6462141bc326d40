"""POST /generate and /generate_stream, as Text Generation Inference has them."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field

from schemas.common import Items, Omitted, RequestModel
from schemas.sampling import MAX_SAMPLES, MAX_STOPS, MAX_TOP_LOGPROBS, MINUS_ONE_IS_NONE

FinishReason = Literal["length", "eos_token", "stop_sequence"]


class TGIGrammar(RequestModel):
    type: Literal["json", "json_schema", "regex"]
    value: str | dict[str, Any]


class TGIParameters(RequestModel):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "typical_p": ("this server has no typical sampling", 1),
        "watermark": ("this server does not watermark", False),
    }

    adapter_id: str | None = None
    best_of: int = Field(1, ge=1, le=MAX_SAMPLES)
    decoder_input_details: bool = False
    details: bool = False
    do_sample: bool = False
    frequency_penalty: float = 0
    grammar: TGIGrammar | None = None
    max_new_tokens: Annotated[Annotated[int, Field(ge=1)] | None, MINUS_ONE_IS_NONE] = None
    repetition_penalty: float = 1
    return_full_text: bool = False
    seed: Annotated[int | None, MINUS_ONE_IS_NONE] = None
    stop: Items[str] = Field([], max_length=MAX_STOPS)
    temperature: float = 1
    top_k: int = 0
    top_n_tokens: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    top_p: float = 1
    truncate: int | None = Field(None, ge=1, description="Keep only the input's last tokens.")

    @property
    def wants_details(self) -> bool:
        return self.details or self.decoder_input_details

    @property
    def samples(self) -> bool:
        return self.do_sample or (self.temperature, self.top_k, self.top_p) != (1, 0, 1)


class TGIRequest(RequestModel):
    inputs: str = Field(min_length=1)
    parameters: TGIParameters = TGIParameters()
    stream: bool = Field(False, description="For the route /.")
    model: str | None = Field(None, description="Default: the first model that generates.")


@dataclass(slots=True)
class PrefillToken:
    id: int
    text: str
    logprob: float | None


@dataclass(slots=True)
class Token(PrefillToken):
    special: bool


class Details(BaseModel):
    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None
    prefill: list[PrefillToken]
    tokens: list[Token]
    top_tokens: Omitted[list[list[Token]]] = None


class OtherSequence(Details):
    generated_text: str


class BestDetails(Details):
    best_of_sequences: Omitted[list[OtherSequence]] = None


class Generated(BaseModel):
    generated_text: str
    details: Omitted[BestDetails] = None


class StreamDetails(BaseModel):
    finish_reason: FinishReason
    generated_tokens: int
    input_length: int
    seed: int | None


class GeneratedToken(BaseModel):
    """An event of a stream. The last has the text, and any details."""

    index: int
    token: Token
    top_tokens: Omitted[list[Token]] = None
    generated_text: str | None = None
    details: StreamDetails | None = None


class TGIError(BaseModel):
    error: str
    error_type: str
