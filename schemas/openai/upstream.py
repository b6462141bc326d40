"""The little that is read of a request that is passed on to another server."""

from pydantic import Field

from schemas.common import RequestModel, UserFields
from schemas.openai.generation import StreamOptions
from schemas.sampling import MAX_SAMPLES, TokenLimit


class Relayed(RequestModel, UserFields):
    model: str
    n: int = Field(1, ge=1, le=MAX_SAMPLES)
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
