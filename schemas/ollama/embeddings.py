"""POST /api/embed and /api/embeddings"""

from typing import Annotated

from pydantic import BaseModel, Field

from schemas.common import Items, Omitted, expecting
from schemas.ollama.common import ModelRequest


class EmbedRequest(ModelRequest):
    input: Annotated[str | Items[str], expecting("a string or a list of strings")] = []
    truncate: bool = Field(True, description="Cut an input that is longer than the context.")
    dimensions: int = Field(0, ge=0)
    input_type: str | None = Field(
        None, max_length=256, description='Not Ollama\'s: "query", "document" or a prompt\'s name.'
    )


class EmbedReply(BaseModel):
    model: str
    total_duration: int
    load_duration: int
    prompt_eval_count: int
    truncated: Omitted[list[int]] = Field(None, description="The inputs that filled the context.")
    embeddings: list[list[float]] = []


class OneEmbeddingRequest(ModelRequest):
    prompt: str = ""


class OneEmbedding(BaseModel):
    embedding: list[float]
