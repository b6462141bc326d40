"""What a model is and what it can do, for the routes that list models."""

from typing import Literal

from msgspec import Struct

from backends.base import Task
from gateway.models.managed import ManagedModel

Capability = Literal["completion", "chat", "tools", "thinking", "insert", "embedding", "rerank"]
_BY_TASK: dict[Task, Capability] = {
    "generate": "completion",
    "embed": "embedding",
    "rerank": "rerank",
}


class ModelFacts(Struct, frozen=True, kw_only=True):
    """None is what cannot be known, as of an upstream or of files that are not here yet."""

    task: Task | None = None
    backend: str | None = None
    architecture: str | None = None
    parameters: int | None = None
    size_bytes: int | None = None
    quantization: str | None = None
    context: int | None = None
    dimensions: int | None = None
    chat_template: str | None = None
    tool_format: str | None = None
    thinking: str | None = None
    capabilities: tuple[Capability, ...] = ()


async def facts_of(managed: ManagedModel) -> ModelFacts:
    """It never loads the model."""
    if managed.upstream:
        return ModelFacts(backend="openai", context=managed.settings.context)
    if (info := managed.info) is None:
        return ModelFacts(context=managed.settings.context)
    capabilities = [its for task, its in _BY_TASK.items() if task in info.capabilities]
    capabilities += ["insert"] if info.task == "generate" and info.vocabulary.fill_in else []
    chat = managed.served.chat if managed.served and info.task == "generate" else None
    reply = chat.reply if chat and not chat.problem else None
    capabilities += ["chat", "tools"] if reply else []
    capabilities += ["thinking"] if reply and reply.thinking_style else []
    return ModelFacts(
        task=info.task,
        backend=info.backend,
        architecture=info.architecture,
        parameters=info.parameters,
        size_bytes=info.size_bytes,
        quantization=info.quantization,
        context=info.context,
        dimensions=info.dimensions,
        chat_template=chat and chat.source,
        tool_format=reply and reply.tool_format.name,
        thinking=reply and reply.thinking_style,
        capabilities=tuple(capabilities),
    )
