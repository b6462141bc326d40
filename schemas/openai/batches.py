"""/v1/files and /v1/batches"""

from typing import Any, Literal

from pydantic import BaseModel, Field

from schemas.common import Metadata, PageQuery, RequestModel, TokenUsage

Endpoint = Literal["/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses"]
BatchStatus = Literal[
    "validating",
    "in_progress",
    "finalizing",
    "cancelling",
    "completed",
    "failed",
    "expired",
    "cancelled",
]


# The last two are for images, which requests then name by their ids.
Purpose = Literal["batch", "vision", "user_data"]


class File(BaseModel):
    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    expires_at: int | None
    filename: str
    purpose: str
    status: Literal["processed"] = "processed"


class FileQuery(PageQuery):
    limit: int = Field(10_000, ge=1, le=10_000)
    purpose: str | None = Field(None, max_length=100)


class Expiry(RequestModel):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(ge=1, le=10**9)


class Upload(RequestModel):
    """The form's fields beside its file."""

    purpose: Purpose
    expires_after: Expiry | None = None


class NewBatch(RequestModel):
    input_file_id: str = Field(max_length=200)
    endpoint: Endpoint
    completion_window: str = Field("24h", pattern=r"^[1-9][0-9]{0,2}[smhd]$")
    metadata: Metadata | None = None
    output_expires_after: Expiry | None = None


class BatchLine(RequestModel):
    custom_id: str = Field(min_length=1, max_length=200)
    method: str = Field("POST", pattern="(?i)^post$")
    url: Endpoint | None = None
    body: dict[str, Any]


class RequestCounts(BaseModel):
    total: int = 0
    completed: int = 0
    failed: int = 0


class BatchError(BaseModel):
    code: str | None
    message: str
    param: str | None = None
    line: int | None = None


class BatchErrors(BaseModel):
    object: Literal["list"] = "list"
    data: list[BatchError]


class Batch(BaseModel):
    id: str
    object: Literal["batch"] = "batch"
    endpoint: str = Field(description="Empty where each line names its own.")
    input_file_id: str
    completion_window: str
    status: BatchStatus = "validating"
    output_file_id: str | None = None
    error_file_id: str | None = None
    errors: BatchErrors | None = None
    created_at: int
    in_progress_at: int | None = None
    expires_at: int | None = None
    finalizing_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None
    request_counts: RequestCounts = RequestCounts()
    usage: TokenUsage | None = None
    metadata: Metadata | None = None
    output_expires_after: Expiry | None = None
