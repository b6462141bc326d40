"""GET /v1/models, for a request that has `anthropic-version`."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field


class ModelsQuery(BaseModel):
    after_id: str | None = None
    before_id: str | None = None
    limit: int = Field(20, ge=1, le=1000)


class ModelInfo(BaseModel):
    type: Literal["model"] = "model"
    id: str
    display_name: str
    created_at: datetime
    lifecycle: Literal["active"] = "active"
    # Both are the context, which a prompt and its reply share.
    max_input_tokens: int | None
    max_tokens: int | None
    # These are the features of Anthropic's own service.
    capabilities: None = None


class ModelPage(BaseModel):
    data: list[ModelInfo]
    first_id: str | None
    last_id: str | None
    has_more: bool
