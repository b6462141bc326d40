"""The settings that a backend needs in order to load one model."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import AfterValidator, BaseModel, BeforeValidator, ByteSize, ConfigDict, Field

from backends.artifacts.sources import Source
from backends.base import Pooling
from backends.errors import LoadError

# For a backend that does not plan its memory: models claim up to a million tokens.
DEFAULT_CONTEXT = 8192
# A draft model loads last, and must not take all that the model left for others.
_DRAFT_CONTEXT = 32_768


def _fold_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _has_a_unit(size: ByteSize) -> ByteSize:
    if 0 < size < 10**6:
        raise ValueError('It should be a size with its unit, such as "12GB"')
    return size


Size = Annotated[ByteSize, AfterValidator(_has_a_unit)]
AnyCase = BeforeValidator(_fold_case)
KVCache = Literal["auto", "float16", "int8", "mixed", "fp8"]
# What the torch backend can round weights to as it loads them. Any other is a GGUF format.
TORCH_QUANTS = ("fp8", "int8", "int4")


def default_home() -> Path:
    return platformdirs.user_data_path("hearthgate", appauthor=False)


class ModelSpec(BaseModel):
    """`docs/configuration.md` describes each field. None leaves the choice to the backend.

    A backend adds settings and checks of its own in a subclass: see `backends.registry`.
    """

    model_config = ConfigDict(extra="allow")

    source: str = Field(min_length=1)
    backend: Annotated[str, AnyCase] = "auto"
    quantize: Annotated[str | None, AnyCase] = None
    context: int | None = Field(None, ge=8, le=2**24)
    max_context: int | None = Field(None, ge=8, le=2**24)
    cache_tokens: int | None = Field(None, ge=8, le=2**26)
    host_memory: Annotated[Size, Field(gt=0)] | None = None
    gpu_memory: Annotated[Size, Field(gt=0)] | None = None
    checkpoint_memory: Size | None = None
    max_running: int | None = Field(None, ge=1, le=4096)
    batch_tokens: int | None = Field(None, ge=8, le=2**16)
    threads: int | None = Field(None, ge=1, le=512)
    step_timeout: float = Field(300, gt=0, le=86_400)
    gpu_layers: int = Field(-1, ge=-1, le=4096)
    cpu_experts: int | None = Field(None, ge=0, le=4096)
    split_mode: Annotated[Literal["layer", "row", "none"], AnyCase] = "layer"
    tensor_split: list[Annotated[float, Field(ge=0, allow_inf_nan=False)]] = []
    main_gpu: int = Field(0, ge=0, le=255)
    tensor_parallel: int = Field(1, ge=1, le=256)
    flash_attention: bool | None = None
    kv_cache: Annotated[KVCache, AnyCase] = "auto"
    lookup: bool = True
    draft_model: str | None = Field(None, min_length=1)
    draft_head: bool | Annotated[str, Field(min_length=1)] | None = Field(
        None, union_mode="left_to_right"
    )
    draft_tokens: int = Field(16, ge=0, le=63)
    mmproj: bool | Annotated[str, Field(min_length=1)] = Field(True, union_mode="left_to_right")
    pooling: Annotated[Pooling | None, AnyCase] = None
    device: Annotated[str, AnyCase] = "auto"
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], AnyCase] = "auto"
    memory_fraction: float | None = Field(None, gt=0, le=1)
    fast_path: bool = True
    peft_adapters: bool | None = None
    allow_pickle: bool = False
    trust_remote_code: bool = False

    @property
    def parsed_source(self) -> Source:
        source = Source.parse(self.source, self.quantize)
        return replace(source, pickles=self.allow_pickle, code=self.trust_remote_code)

    @property
    def only_on_torch(self) -> str | None:
        """A number format that it asks for and that only the torch backend has."""
        if (quant := self.parsed_source.quant) in TORCH_QUANTS:
            return f'`quantize = "{quant}"`'
        return '`kv_cache = "fp8"`' if self.kv_cache == "fp8" else None

    @property
    def devices(self) -> int:
        """How many GPUs one copy of it is for."""
        return max(self.tensor_parallel, len(self.tensor_split))

    @property
    def draft(self) -> "ModelSpec | None":
        if self.draft_model is None:
            return None
        own: dict[str, Any] = {"source": self.draft_model, "quantize": None, "draft_model": None}
        own |= {"max_context": min(self.max_context or _DRAFT_CONTEXT, _DRAFT_CONTEXT)}
        return self.model_copy(update=own | {"mmproj": False, "draft_head": False})

    def for_backend(self) -> dict[str, Any]:
        """The settings that were given, without those that only the gateway reads."""
        names = {*ModelSpec.model_fields, *(self.model_extra or {})}
        return self.model_dump(mode="json", include=names, exclude_defaults=True)

    def context_for(self, trained: int, intended: int | None = None) -> int:
        """`trained` is the most that the model can take; `intended`, what its authors use."""
        if self.context is None:
            return min(self.longest_context(trained, intended), self.max_context or DEFAULT_CONTEXT)
        return self.longest_context(trained)

    def longest_context(self, trained: int, intended: int | None = None) -> int:
        """As `context_for`, for a backend that goes on to fit the context to the memory."""
        if self.context is None:
            return min(filter(None, (trained, intended, self.max_context, self.cache_tokens)))
        if self.context > trained:
            raise LoadError(f"`context` is {self.context}, but the model takes at most {trained}")
        return self.context
