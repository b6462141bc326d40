"""POST /v1/embeddings"""

from typing import Literal

from pydantic import AliasChoices, BaseModel, Field

from schemas.common import RequestModel, TextsOrTokens, UserFields


class EmbeddingRequest(RequestModel, UserFields):
    model: str
    input: TextsOrTokens
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    input_type: str | None = Field(
        None,
        max_length=256,
        validation_alias=AliasChoices("input_type", "prompt_name"),
        description='Not OpenAI\'s: "query", "document", or the name of another of its prompts.',
    )


class Embedding(BaseModel):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | str = Field(description="As base64: little-endian float32.")


class EmbeddingUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(BaseModel):
    object: Literal["list"] = "list"
    model: str
    usage: EmbeddingUsage
    data: list[Embedding]
