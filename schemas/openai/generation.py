"""What chat and text completions share."""

from typing import Literal

from pydantic import BaseModel

from schemas.common import Dropped, Omitted, RequestModel, Timings, UserFields
from schemas.openai.constraints import ConstraintFields
from schemas.sampling import GenerationOptions

FinishReason = Literal["stop", "length"]


class StreamOptions(RequestModel, frozen=True):
    include_usage: bool = False


class GenerationRequest(GenerationOptions, ConstraintFields, UserFields):
    model: str
    stream_options: StreamOptions = StreamOptions()


class PromptTokensDetails(BaseModel):
    cached_tokens: int


class CompletionTokensDetails(BaseModel):
    reasoning_tokens: int
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class CompletionUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class GenerationReply(BaseModel):
    id: str
    created: int
    model: str
    usage: CompletionUsage | None = None
    timings: Omitted[Timings] = None
    dropped: Omitted[Dropped] = None
