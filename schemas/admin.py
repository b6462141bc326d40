"""/admin/models, /v1/load_lora_adapter and /v1/unload_lora_adapter"""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from schemas.common import RequestModel
from schemas.keys import ModelName
from schemas.openai.models import Model

AdapterScale = Annotated[float, Field(ge=-100, le=100, allow_inf_nan=False)]


class UnloadAdapter(RequestModel):
    lora_name: ModelName


class LoadAdapter(UnloadAdapter):
    lora_path: str = Field(min_length=1, max_length=4096, description="Inside `adapter_dir`.")
    model: str | None = Field(None, description="Needed only if the base model cannot be told.")
    scale: AdapterScale = 1.0
    load_inplace: bool = Field(False, description="Replace an adapter of this name.")


class CacheStatus(BaseModel):
    bytes_per_token: int | None
    capacity_tokens: int
    running_tokens: int
    parked_tokens: int


class AdapterStatus(BaseModel):
    name: str
    path: str
    scale: float


class ModelStatus(Model):
    source: str
    error: str | None = Field(description="Why the last load failed.")
    memory_bytes: int = Field(description="What it counts against `memory_budget` now.")
    active_requests: int
    queued_requests: int
    idle_seconds: float | None
    cache: CacheStatus | None
    adapters: list[AdapterStatus]
    replicas: list[str] = Field([], description="The state of each, if it has several.")


class ModelStatusList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelStatus]
    memory_bytes: int
    memory_budget: int | None


class Tensor(BaseModel):
    name: str
    shape: list[int]
    dtype: str
    bytes: int


class TensorList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Tensor]
