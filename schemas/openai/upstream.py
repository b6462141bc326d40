"""The little that is read of a request that is passed on to another server."""

from pydantic import Field

from schemas.common import RequestModel, UserFields
from schemas.openai.generation import StreamOptions
from schemas.sampling import MAX_SAMPLES, OptionalLimit


class Relayed(RequestModel, UserFields):
    model: str
    n: int = Field(1, ge=1, le=MAX_SAMPLES)
    # More samples that are written and billed, under OpenAI's name and llama.cpp's.
    best_of: int = Field(1, ge=0, le=MAX_SAMPLES)
    n_cmpl: int = Field(1, ge=1, le=MAX_SAMPLES)
    max_tokens: OptionalLimit = None
    max_completion_tokens: OptionalLimit = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
