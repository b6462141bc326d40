"""POST /v1/rerank, in the shape that Cohere and Jina share. TEI calls the documents `texts`."""

from typing import Annotated, Self

from pydantic import AliasChoices, BaseModel, Field, model_validator

from schemas.common import Items, Omitted, RequestModel, UserFields, expecting, refusal

MAX_DOCUMENTS = 10_000


class Document(BaseModel):
    text: str


class RerankRequest(RequestModel, UserFields):
    model: str | None = Field(None, description="Default: the first reranker.")
    query: str
    documents: Items[
        Annotated[str | Document, expecting("a string, or an object with a `text`")]
    ] = Field([], max_length=MAX_DOCUMENTS, validation_alias=AliasChoices("documents", "texts"))
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = True
    max_tokens_per_doc: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _has_documents(self) -> Self:
        if not self.documents:
            raise refusal("documents", "there is none to rank", "missing_required_parameter")
        return self

    @property
    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]


class Ranked(BaseModel):
    index: int
    relevance_score: float
    document: Omitted[Document] = None


class RerankUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class Ranking(BaseModel):
    id: str
    model: str
    usage: RerankUsage
    results: list[Ranked] = Field(description="The most relevant first.")
