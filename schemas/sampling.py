"""The fields that say how to generate, which several APIs share, and their limits."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field, field_validator

from schemas.common import Items, RequestModel, TokenIds, expecting

MAX_SAMPLES = 128
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 1024
MAX_BIASES = 10_000
MAX_TOP_LOGPROBS = 20

# Clients of llama.cpp and Ollama send -1 for no limit, and for no seed.
MINUS_ONE_IS_NONE = BeforeValidator(lambda value: None if value == -1 else value)
TokenLimit = Annotated[int, Field(ge=0, lt=2**63)]
OptionalLimit = Annotated[TokenLimit | None, MINUS_ONE_IS_NONE]
Stops = Annotated[
    str | Annotated[Items[str], Field(max_length=MAX_STOPS)],
    expecting(f"a string or a list of up to {MAX_STOPS} strings"),
]


class SamplingFields(BaseModel):
    """An absent field falls back on the model's settings, then on its generation config."""

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31, description="0 or -1 keeps every token.")
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    max_tokens: OptionalLimit = Field(None, description="Default: until the context is full.")


class GenerationOptions(RequestModel, SamplingFields):
    n: int = Field(1, ge=1, le=MAX_SAMPLES)
    seed: Annotated[Annotated[int, Field(ge=-(2**63), lt=2**64)] | None, MINUS_ONE_IS_NONE] = None
    logit_bias: Annotated[
        dict[int, Annotated[float, Field(ge=-100, le=100)]],
        Field(fail_fast=True, max_length=MAX_BIASES),
    ] = {}
    stop: Stops = []
    stop_token_ids: TokenIds = Field([], max_length=MAX_STOP_TOKENS)
    ignore_eos: bool = False
    stream: bool = False

    @field_validator("stop")
    @classmethod
    def _list_stops(cls, stop: str | list[str]) -> list[str]:
        stops = [stop] if isinstance(stop, str) else stop
        if any(len(each) > MAX_STOP_LENGTH for each in stops):
            raise ValueError(f"A stop string can have at most {MAX_STOP_LENGTH} characters")
        return [each for each in stops if each]
