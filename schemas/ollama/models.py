"""Listing, showing, adding and removing models."""

from datetime import datetime
from typing import Any

from pydantic import AliasChoices, BaseModel, Field

from schemas.common import Omitted
from schemas.ollama.common import OllamaModel


class Version(BaseModel):
    version: str


class NamedModel(OllamaModel):
    model: str = Field(validation_alias=AliasChoices("model", "name"))


class ModelDetails(BaseModel):
    parent_model: str = ""
    format: str
    family: str
    families: list[str]
    parameter_size: str
    quantization_level: str
    context_length: Omitted[int] = None
    embedding_length: Omitted[int] = None


class Listed(BaseModel):
    name: str
    model: str
    size: int
    digest: str
    details: ModelDetails


class Tag(Listed):
    modified_at: datetime
    capabilities: list[str]


class Tags(BaseModel):
    models: list[Tag]


class Running(Listed):
    expires_at: datetime
    size_vram: int
    context_length: int


class RunningList(BaseModel):
    models: list[Running]


class Shown(BaseModel):
    modelfile: str = ""
    parameters: str
    template: str
    details: ModelDetails
    model_info: dict[str, Any]
    capabilities: list[str]
    modified_at: datetime


class PullRequest(NamedModel):
    stream: bool = True


class PullStatus(BaseModel):
    status: str
    digest: Omitted[str] = None
    total: Omitted[int] = None
    completed: Omitted[int] = None


class CopyRequest(OllamaModel):
    source: str
    destination: str
