"""GET /api/tags, /api/ps and /api/version, and POST /api/show"""

import asyncio
import hashlib
from datetime import UTC, datetime, timedelta
from typing import Any

from gateway.apis.ollama.decode import NAMES
from gateway.http.routing import CurrentAccount, CurrentCatalog, Router
from gateway.models.catalog import Target
from gateway.models.facts import ModelFacts, facts_of
from gateway.models.managed import ManagedModel
from schemas.ollama.common import OllamaError
from schemas.ollama.models import (
    ModelDetails,
    NamedModel,
    Running,
    RunningList,
    Shown,
    Tag,
    Tags,
    Version,
)

# Clients choose features by it. This release of Ollama's has all the routes that are served here.
OLLAMA_VERSION = "0.14.0"
# Ollama's clients show a time as far off as this as "Forever".
_FOR_EVER = timedelta(days=100 * 365)
_CAPABILITIES = ("completion", "tools", "insert", "vision", "thinking", "embedding")
_FORMATS = {"llama": "gguf", "torch": "safetensors"}
# Clients look for these of Go's template variables to learn what a model can do.
_VARIABLES = {"insert": ".Suffix", "tools": ".Tools"}

router = Router("any key", errors=OllamaError)


@router.head("/api/version", include_in_schema=False)
@router.get("/api/version", openapi_extra={"security": []})
async def ollama_version() -> Version:
    """The version of Ollama whose API this is. Needs no key."""
    return Version(version=OLLAMA_VERSION)


@router.head("/api/tags", include_in_schema=False)
@router.get("/api/tags")
async def ollama_tags(catalog: CurrentCatalog, account: CurrentAccount) -> Tags:
    targets = catalog.permitted(account.key.models)
    described = await asyncio.gather(*(facts_of(target.model) for target in targets))
    return Tags(
        models=[
            Tag(
                **_listed(name, target, facts),
                size=facts.size_bytes or 0,
                modified_at=_modified_at(target.model),
                capabilities=_capabilities(facts),
            )
            for target, facts in zip(targets, described, strict=True)
            for name in target.names
        ]
    )


@router.get("/api/ps")
async def ollama_ps(catalog: CurrentCatalog, account: CurrentAccount) -> RunningList:
    loaded = [t for t in catalog.permitted(account.key.models) if t.model.served and not t.adapter]
    return RunningList(models=await asyncio.gather(*map(_running, loaded)))


@router.post("/api/show")
async def ollama_show(body: NamedModel, catalog: CurrentCatalog, account: CurrentAccount) -> Shown:
    managed = catalog.find(body.model, account.key.models).model
    facts = await facts_of(managed)
    capabilities, family = _capabilities(facts), facts.architecture or "unknown"
    info = {
        "general.architecture": family,
        "general.basename": body.model.removesuffix(":latest"),
        "general.parameter_count": facts.parameters,
        f"{family}.context_length": facts.context,
        f"{family}.embedding_length": facts.dimensions,
    }
    return Shown(
        parameters=_parameters(managed, facts),
        template=_template(facts, capabilities),
        details=_details(facts),
        model_info={name: value for name, value in info.items() if value is not None},
        capabilities=capabilities,
        modified_at=_modified_at(managed),
    )


async def _running(target: Target) -> Running:
    managed, facts = target.model, await facts_of(target.model)
    left = timedelta(seconds=min(managed.seconds_left, _FOR_EVER.total_seconds()))
    return Running(
        **_listed(target.id, target, facts),
        size=managed.memory_bytes,
        size_vram=_gpu_bytes(managed),
        context_length=facts.context or 0,
        expires_at=datetime.now(UTC) + left,
    )


def _gpu_bytes(managed: ManagedModel) -> int:
    """Ollama counts memory that a GPU shares with the processor, as on a Mac, as the GPU's."""
    if managed.info is None or managed.info.device == "cpu":
        return 0
    return managed.info.gpu_bytes or managed.memory_bytes


def _listed(name: str, target: Target, facts: ModelFacts) -> dict[str, Any]:
    tagged = name if ":" in name else f"{name}:latest"
    # It tells models apart, and is the same for two names of one. It is no hash of the weights.
    digest = hashlib.sha256(target.id.encode()).hexdigest()
    return {"name": tagged, "model": tagged, "digest": digest, "details": _details(facts)}


def _modified_at(managed: ManagedModel) -> datetime:
    return datetime.fromtimestamp(managed.created, UTC)


def _capabilities(facts: ModelFacts) -> list[str]:
    return [each for each in _CAPABILITIES if each in facts.capabilities]


def _details(facts: ModelFacts) -> ModelDetails:
    count = facts.parameters or 0
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"
    return ModelDetails(
        format=_FORMATS.get(facts.backend or "", ""),
        family=facts.architecture or "",
        families=[facts.architecture] if facts.architecture else [],
        parameter_size=size if count else "",
        quantization_level=(facts.quantization or "").upper(),
        context_length=facts.context,
        embedding_length=facts.dimensions,
    )


def _parameters(managed: ManagedModel, facts: ModelFacts) -> str:
    own = managed.info.sampling_defaults if managed.info else {}
    values = {"num_ctx": facts.context} | own
    values |= managed.settings.defaults.model_dump(exclude_none=True)
    given = ((name, value) for name, value in values.items() if value is not None)
    return "\n".join(f"{NAMES.get(name, name):30} {value}" for name, value in given)


def _template(facts: ModelFacts, capabilities: list[str]) -> str:
    """The model's own Jinja template, after a comment that names those variables."""
    variables = [word for capability, word in _VARIABLES.items() if capability in capabilities]
    comment = f"{{#- Takes {' and '.join(variables)} -#}}" if variables else ""
    return comment + (facts.chat_template or "")
