"""POST /v1/completions"""

from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator

from schemas.common import TextsOrTokens, refusal
from schemas.openai.generation import FinishReason, GenerationReply, GenerationRequest
from schemas.sampling import MAX_TOP_LOGPROBS


class CompletionRequest(GenerationRequest):
    prompt: TextsOrTokens
    suffix: str = Field("", description="The text after the gap, for models with fill-in tokens.")
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    best_of: int = Field(1, description="Accepted only as 1 or as `n`.")

    @model_validator(mode="after")
    def _reconcile(self) -> Self:
        if self.best_of not in (1, self.n):
            raise refusal("best_of", "Not supported. Ask for `n` choices with logprobs, and pick")
        if self.suffix and self.echo:
            raise refusal("suffix", "Cannot be combined with `echo`", "invalid_value")
        return self


class CompletionLogprobs(BaseModel):
    """The first token of an echoed prompt has null for both its logprob and its alternatives."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(BaseModel):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason | None


class Completion(GenerationReply):
    """A whole reply, or one chunk of a stream."""

    object: Literal["text_completion"] = "text_completion"
    choices: list[CompletionChoice]
