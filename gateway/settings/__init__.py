"""The settings, and what each may hold. `docs/configuration.md` describes them."""

import math
import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    SecretStr,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from backends.artifacts.sources import Source
from backends.spec import AnyCase, ModelSpec, default_home
from schemas.admin import AdapterScale
from schemas.sampling import OptionalLimit, SamplingFields

DEFAULT_MODELS = {
    "chat": {"source": "HuggingFaceTB/SmolLM2-360M-Instruct"},
    "embed": {"source": "sentence-transformers/all-MiniLM-L6-v2"},
}


def _split_commas(value: Any) -> Any:
    if isinstance(value, str):
        return [
            part for part in (each.strip(" \"'") for each in value.strip("[]").split(",")) if part
        ]
    return value


Words = Annotated[list[str], NoDecode, BeforeValidator(_split_commas)]


class ServerSettings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="HEARTHGATE_", extra="forbid", env_ignore_empty=True
    )

    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8000, ge=0, le=65535)
    api_key: SecretStr | None = None
    no_auth: bool = False
    cors_origins: Words = []
    backend: Annotated[str | None, AnyCase] = None
    home: Path = Field(default_factory=default_home)
    database: SecretStr | None = None
    max_body_mb: int = Field(32, ge=1, le=1024)
    image_hosts: Words = []
    client_timeout_seconds: float = Field(60, gt=0, le=86_400)
    heartbeat_seconds: float = Field(15, gt=0)
    shutdown_seconds: float = Field(120, ge=0)
    log_level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] = "info"
    log_format: Annotated[Literal["text", "json"], AnyCase] = "text"
    share_prefix_cache: bool = False
    memory_cache_size: ByteSize | None = None
    disk_cache: bool | None = None
    disk_cache_size: ByteSize = ByteSize(20 * 10**9)
    disk_cache_min_free: ByteSize = ByteSize(5 * 10**9)
    cache_min_tokens: int = Field(512, ge=1, le=2**24)
    remember_draws: bool = True
    store_responses: bool = True
    retention_days: float = Field(30, gt=0, le=36_500)
    max_file_mb: int = Field(200, ge=1, le=10_000)
    max_audio_mb: int = Field(1000, ge=1, le=2000)
    max_audio_seconds: int = Field(14_400, ge=1, le=86_400)
    max_storage_mb: int = Field(50_000, ge=1, le=10**9)
    public_metrics: bool = False
    otlp_endpoint: str | None = None
    memory_budget: ByteSize | None = None
    gpu_memory_budget: ByteSize | None = None
    unload_wait_seconds: float = Field(120, gt=0, le=86_400)
    adapter_dir: Path | None = None
    preset_dir: Path | None = None
    model_dir: Path | None = None

    @property
    def retention_seconds(self) -> int:
        return math.ceil(self.retention_days * 86_400)

    @property
    def storage_bytes(self) -> int:
        return self.max_storage_mb * 2**20

    @property
    def cache_folder(self) -> Path:
        return self.home / "prompt-cache"

    @property
    def adapter_folder(self) -> Path:
        return self.adapter_dir or self.home / "adapters"

    @property
    def preset_folder(self) -> Path:
        return self.preset_dir or self.home / "presets"

    @field_validator("memory_budget", "gpu_memory_budget")
    @classmethod
    def _has_a_unit(cls, size: ByteSize | None) -> ByteSize | None:
        if size is not None and size < 10**6:
            raise ValueError('It should be a size with its unit, such as "12GB"')
        return size

    @field_validator("memory_cache_size", "disk_cache_size", "disk_cache_min_free")
    @classmethod
    def _is_nothing_or_has_a_unit(cls, size: ByteSize | None) -> ByteSize | None:
        return size and cls._has_a_unit(size)

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        if key is not None and not re.fullmatch(r"[!-~]+", key.get_secret_value()):
            raise ValueError("A key must be printable ASCII without spaces, and not empty")
        return key

    @field_validator("database")
    @classmethod
    def _is_postgres(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None and not re.match(r"postgres(ql)?://", url.get_secret_value()):
            raise ValueError("It should be a URL such as postgresql://user@host/hearthgate")
        return url

    @field_validator("cors_origins")
    @classmethod
    def _as_browsers_send_them(cls, origins: list[str]) -> list[str]:
        origins = [origin.lower().rstrip("/") for origin in origins]
        for origin in origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*]+", origin):
                raise ValueError(
                    f"{origin!r} is not an origin such as https://app.example.com, or *"
                )
        return origins

    @field_validator("image_hosts")
    @classmethod
    def _are_bare_hosts(cls, hosts: list[str]) -> list[str]:
        for host in hosts:
            if not re.fullmatch(r"[\w.-]+|[\da-f]*:[\da-f]*:[\da-f:.]*", host, re.ASCII | re.I):
                raise ValueError(f"{host!r} is not a bare name or address, such as files.lan")
        return [host.lower() for host in hosts]

    @field_validator("otlp_endpoint")
    @classmethod
    def _is_a_url(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(r"https?://\S+", url, re.IGNORECASE):
            raise ValueError("It should be a URL such as http://localhost:4318")
        return url

    @field_validator("home", "adapter_dir", "preset_dir", "model_dir")
    @classmethod
    def _absolute(cls, folder: Path | None) -> Path | None:
        return folder and folder.expanduser().absolute()


class Defaults(SamplingFields):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Prices(BaseModel):
    """For a million tokens, in any one currency."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    input: float = Field(0, ge=0, le=1e9)
    cached_input: float | None = Field(None, ge=0, le=1e9)
    output: float = Field(0, ge=0, le=1e9)
    # For a minute that is transcribed, and for a million characters that are spoken.
    audio_minute: float = Field(0, ge=0, le=1e9)
    characters: float = Field(0, ge=0, le=1e9)

    def cost(
        self, prompt: int, cached: int, completion: int, seconds: int = 0, characters: int = 0
    ) -> float:
        cached_price = self.input if self.cached_input is None else self.cached_input
        fresh = (prompt - cached) * self.input
        text = fresh + cached * cached_price + completion * self.output
        return (text + characters * self.characters) / 1e6 + seconds / 60 * self.audio_minute


class AdapterSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    path: str = Field(min_length=1)
    scale: AdapterScale = 1.0


def _path_alone(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


ToolFormatName = Literal[
    "auto", "generic", "hermes", "qwen_xml", "harmony", "gemma4", "glm",
    "deepseek_v3", "deepseek_v31", "deepseek_v32", "deepseek_v4", "deepseek_v41",
    "kimi_k2", "kimi_k3", "minimax_m2", "minimax_m3", "llama3", "llama4", "mistral", "mistral_args",
    "nemotron", "granite3", "lfm2", "muse", "inkling", "cohere", "solar", "minicpm5", "apriel",
]  # fmt: skip


class ModelSettings(ModelSpec):
    aliases: Words = []
    preload: bool = True
    idle_timeout: float | None = Field(None, gt=0, le=10**9)
    adapters: dict[str, Annotated[AdapterSettings, BeforeValidator(_path_alone)]] = {}
    max_queue: int = Field(256, ge=0, le=100_000)
    chat_template: str | None = None
    tool_format: Annotated[ToolFormatName, AnyCase] = "auto"
    describe_schema: bool = True
    thinking_budget: OptionalLimit = None
    keep_answer_room: bool = True
    loop_guard: bool = True
    defaults: Defaults = Defaults()
    prices: Prices | None = None
    overflow: Annotated[Literal["error", "truncate", "shift"], AnyCase] = "error"
    anchor_tokens: int | None = Field(None, ge=0)
    token_arrays: Annotated[Literal["cl100k_base", "native"], AnyCase] = "cl100k_base"
    replicas: int = Field(1, ge=1, le=256)
    routing: Annotated[Literal["prefix", "round_robin"], AnyCase] = "prefix"
    gpus: float | None = Field(None, ge=0, le=256)
    fallbacks: Words = []
    base_url: str | None = Field(None, pattern=r"(?i)^https?://[^\s/@?#]+(/[^\s?#]*)?$")
    api_key_env: str | None = Field(None, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    upstream_timeout: float = Field(600, gt=0, le=86_400)
    vision: bool | None = None

    @property
    def is_upstream(self) -> bool:
        return self.backend == "openai"

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.is_upstream != bool(self.base_url):
            raise ValueError('`backend = "openai"` and `base_url` go together')
        if self.is_upstream and (self.adapters or self.replicas > 1):
            raise ValueError("An upstream has no `adapters` or `replicas`; see `fallbacks`")
        if self.vision is not None and not self.is_upstream:
            raise ValueError("`vision` is for an upstream. A local model's own files decide")
        if self.tensor_parallel > 1 and (self.adapters or self.draft_model):
            raise ValueError("`tensor_parallel` does not go with `adapters` or `draft_model`")
        return self


class ClusterSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    address: str | None = Field(None, min_length=1)


class Settings(BaseModel):
    server: ServerSettings
    models: dict[str, ModelSettings]
    cluster: ClusterSettings = ClusterSettings()

    @cached_property
    def ids_by_name(self) -> dict[str, str]:
        """A model also answers to its source, whole or shortened, if no other claims that."""
        ids = {name: id_ for id_, model in self.models.items() for name in (id_, *model.aliases)}
        for id_, model in self.models.items():
            source = Source.parse(model.source)
            for name in (model.source, source.location, source.name):
                ids.setdefault(name, id_)
        return ids

    def model_behind(self, name: str) -> ModelSettings | None:
        """For any name of a model's, or of one of its adapters."""
        bases = (model for model in self.models.values() if name in model.adapters)
        return next(bases, None) or self.models.get(self.ids_by_name.get(name, ""))
