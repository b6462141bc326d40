"""/admin/models, /admin/disk, /admin/requests, /admin/reload and the routes for adapters"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from schemas.common import Omitted, RequestModel, Timings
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


class NewModel(RequestModel):
    """Any other field is one of the model's settings."""

    model_config = ConfigDict(extra="allow")

    id: str | None = Field(None, description="By default, the source's name without its owner.")
    source: ModelName = Field(description="owner/name[:QUANT], or a path in `model_dir`.")
    stream: bool = Field(False, description="Send its progress as server-sent events.")


class RemovedModel(BaseModel):
    id: str
    object: Literal["model"] = "model"
    deleted: bool = True
    freed_bytes: int = Field(description="On this gateway's disk.")


class Reloaded(BaseModel):
    added: list[str] = []
    changed: list[str] = []
    removed: list[str] = []
    failed: dict[str, str] = Field({}, description="Models and adapters, each with the reason.")
    settings: list[str] = Field([], description="The server's settings that have changed.")
    needs_restart: list[str] = Field([], description="Those that keep their old values until then.")

    def lines(self) -> list[str]:
        lists = {"added": self.added, "changed": self.changed, "removed": self.removed}
        lists |= {"now in force": self.settings, "not until a restart": self.needs_restart}
        lines = [f"{label}: {', '.join(names)}" for label, names in lists.items() if names]
        lines += [f"failed: {name}: {reason}" for name, reason in self.failed.items()]
        return lines or ["nothing has changed"]


class CacheStatus(BaseModel):
    bytes_per_token: int | None
    capacity_tokens: int
    running_tokens: int
    parked_tokens: int


class PlanStatus(BaseModel):
    context: int
    cache_tokens: int
    max_running: int
    gpu_layers: list[int] = Field(description="For each GPU. The output counts as a layer.")
    cpu_experts: int = Field(description="The layers whose experts are in main memory.")
    host_bytes: int = Field(description="An estimate, for one replica with its cache full.")
    gpu_bytes: list[int]
    reasons: list[str]


class AdapterStatus(BaseModel):
    name: str
    path: str
    scale: float


class ModelStatus(Model):
    source: str
    error: str | None = Field(description="Why the last load failed.")
    memory_bytes: int = Field(description="What it counts against the budgets now.")
    gpu_bytes: int = Field(0, description="The part of `memory_bytes` that is on GPUs.")
    plan: PlanStatus | None = Field(None, description="How it was fitted at its last load.")
    active_requests: int
    queued_requests: int
    idle_seconds: float | None
    cache: CacheStatus | None
    adapters: list[AdapterStatus]
    replicas: list[str] = Field([], description="The state of each, if it has several.")
    aliases: list[str] = Field([], description="Its copies too.")
    is_added: bool = Field(False, description="False if it comes from the server's settings.")
    settings: dict[str, Any] = Field({}, description="Those that differ from the defaults.")


class AddingStatus(BaseModel):
    id: str
    status: Literal["downloading", "converting", "loading", "ready"]
    file: Omitted[str] = None
    completed: Omitted[int] = Field(None, description="Bytes.")
    total: Omitted[int] = None
    model: Omitted[ModelStatus] = None


class ModelStatusList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelStatus]
    memory_bytes: int
    memory_budget: int | None
    gpu_bytes: int = 0
    gpu_memory_budget: int | None = None
    adding: list[AddingStatus] = []
    not_served: dict[str, str] = Field({}, description="Added names that are left out, and why.")


class Tensor(BaseModel):
    name: str
    shape: list[int]
    dtype: str
    bytes: int


class TensorList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Tensor]


class ModelFiles(BaseModel):
    downloaded_bytes: int
    converted_bytes: int


class DiskUse(BaseModel):
    models: dict[str, ModelFiles] = Field(description="A shared file counts for each model.")
    free_bytes: int = Field(description="On the disk that holds `home`.")


class RecentRequest(BaseModel):
    id: str
    ended_at: float = Field(description="Unix seconds.")
    route: str
    key_id: str
    key_name: str
    model: str | None = Field(description="Null if it was refused before one was found.")
    status: int
    outcome: Literal["ok", "cancelled", "failed"]
    error: str | None = Field(description="The error's code.")
    total_ms: float
    load_ms: float
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    audio_seconds: int = 0
    characters: int = Field(0, description="Spoken.")
    is_estimated: bool = False
    timings: Timings | None = Field(None, description="Null unless a local model worked on it.")


class RecentRequestList(BaseModel):
    object: Literal["list"] = "list"
    data: list[RecentRequest]
