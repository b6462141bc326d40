"""GET /v1/organization/usage/* and GET /v1/usage"""

from typing import Annotated, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from schemas.keys import LAST_SECOND, BudgetPeriod, Key

Second = Annotated[int, Field(ge=0, le=LAST_SECOND)]
Filter = Annotated[list[str], Field(max_length=1000)]
Grouping = Literal[
    "project_id",
    "user_id",
    "api_key_id",
    "model",
    "batch",
    "service_tier",
    "api_source",
    "completion_window",
]


class UsageQuery(BaseModel):
    """A list is given by repeating `name` or `name[]`."""

    # A misspelt filter must not give everyone's total.
    model_config = ConfigDict(extra="forbid")

    start_time: Second
    end_time: Second | None = Field(None, description="Not included. Default: now.")
    bucket_width: Literal["1m", "1h", "1d"] = "1d"
    group_by: list[Grouping] = []
    api_key_ids: Filter = Field([], description="Ids or names.")
    models: Filter = Field([], description="Ids or aliases.")
    user_ids: Filter = Field([], description="What requests sent as `user`.")
    project_ids: Filter = Field([], description="There are no projects, so any gives nothing.")
    batch: bool | None = None
    api_source: Literal["agents_api", "unlabeled"] | None = None
    limit: int | None = Field(None, ge=1, description="Buckets on a page.")
    page: str | None = Field(None, pattern=r"^page_[0-9]{1,12}$")


class UsageResult(BaseModel):
    num_model_requests: int
    project_id: None = None
    user_id: str | None = None
    api_key_id: str | None = None
    api_key_name: str | None = None
    model: str | None = None


class EmbeddingsResult(UsageResult):
    object: Literal["organization.usage.embeddings.result"] = "organization.usage.embeddings.result"
    input_tokens: int


class CompletionsResult(UsageResult):
    object: Literal["organization.usage.completions.result"] = (
        "organization.usage.completions.result"
    )
    input_tokens: int
    output_tokens: int
    input_cached_tokens: int
    input_uncached_tokens: int
    output_reasoning_tokens: int
    input_audio_tokens: int = 0
    output_audio_tokens: int = 0
    batch: bool | None = None
    service_tier: str | None = None
    api_source: str | None = None
    completion_window: str | None = None


class TranscriptionsResult(UsageResult):
    object: Literal["organization.usage.audio_transcriptions.result"] = (
        "organization.usage.audio_transcriptions.result"
    )
    seconds: int


class SpeechesResult(UsageResult):
    object: Literal["organization.usage.audio_speeches.result"] = (
        "organization.usage.audio_speeches.result"
    )
    characters: int


Result = TypeVar("Result", bound=UsageResult)


class Bucket(BaseModel, Generic[Result]):
    object: Literal["bucket"] = "bucket"
    start_time: int
    end_time: int
    results: list[Result]


class UsagePage(BaseModel, Generic[Result]):
    object: Literal["page"] = "page"
    data: list[Bucket[Result]]
    has_more: bool
    next_page: str | None


class Totals(BaseModel):
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    audio_seconds: int = 0
    characters: int = 0


class Remaining(BaseModel):
    """Null where the key has no such limit."""

    rpm: int | None
    tpm: int | None
    concurrency: int | None
    budget: int | None
    budget_resets_at: int | None


class OwnUsage(BaseModel):
    key: Key
    usage: dict[BudgetPeriod, Totals] = Field(description="Today, this month and ever, in UTC.")
    remaining: Remaining
    is_admin: bool = Field(False, description="Whether this caller may use the admin routes.")
