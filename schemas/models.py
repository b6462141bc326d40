"""GET /v1/models and GET /health"""

from typing import Literal

from pydantic import BaseModel, Field

from schemas.common import Omitted


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "hearthgate"
    alias_of: Omitted[str] = None
    task: Literal["generate", "embed"]
    backend: str
    device: str
    architecture: str
    parameters: int
    bytes: int = Field(description="The size of the weights.")
    quantization: str
    context: int = Field(description="The most tokens in a prompt and its reply together.")
    dimensions: Omitted[int] = None


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


class Health(BaseModel):
    status: Literal["ok"] = "ok"
