"""What a model is and what it can do, for the routes that list models."""

import asyncio
import re
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

from msgspec import Struct, ValidationError, convert

from backends.base import ModelInfo, Task
from backends.process.surveyor import files_stamp, take_survey
from gateway.chat.prompt import ChatFormat
from gateway.errors import GatewayError
from gateway.models.managed import ManagedModel
from gateway.models.served import chat_format
from gateway.settings import ModelSettings

if TYPE_CHECKING:
    from gateway.models.upstream import Upstream

Capability = Literal[
    "completion", "chat", "tools", "vision", "thinking", "insert", "embedding", "rerank",
    "transcription", "translation", "speech",
]  # fmt: skip
_BY_TASK: dict[Task, Capability] = {
    "generate": "completion",
    "embed": "embedding",
    "rerank": "rerank",
    "transcribe": "transcription",
    "translate": "translation",
    "speak": "speech",
}
_PASSED_ON: tuple[Capability, ...] = (
    "completion",
    "chat",
    "tools",
    "thinking",
    "insert",
    "embedding",
    "transcription",
    "translation",
    "speech",
)
# What an upstream's model can do, by a pattern in its name.
_BY_NAME: dict[str, list[Capability]] = {
    "embed": ["embedding"],
    "whisper(?!er)": ["transcription", "translation"],
    "transcribe": ["transcription"],
    "tts(?![a-z])": ["speech"],
    "kokoro": ["speech"],
}
# As vLLM, OpenRouter, Groq and Mistral name it.
_CONTEXT_NAMES = ("max_model_len", "context_length", "context_window", "max_context_length")
_UPSTREAM_SECONDS = 2


class _Listing(Struct):
    data: list[dict[str, Any]]


class ModelFacts(Struct, frozen=True, kw_only=True):
    """None is what cannot be known, as of files that are not here yet."""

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
    voices: tuple[str, ...] = ()


class _Inquiry(NamedTuple):
    # What it was made from. Once that changes, the answer is of no use.
    basis: object
    begun: float
    answer: "asyncio.Task[ModelFacts]"


_inquiries: "WeakKeyDictionary[ManagedModel, _Inquiry]" = WeakKeyDictionary()


async def facts_of(managed: ManagedModel) -> ModelFacts:
    """It never loads or downloads the model. Only a first call waits for files or an upstream."""
    if served := managed.served:
        return _facts(served.info, served.chat)
    settings, now = managed.settings, time.monotonic()
    basis = settings, managed.info, files_stamp(settings, managed.home)
    last = _inquiries.get(managed)
    if last is None or last.basis != basis:
        last = _inquiries[managed] = _Inquiry(basis, now, asyncio.create_task(_inquire(managed)))
    elif last.answer.done() and now - last.begun > _lifetime(last.answer.result()):
        _renew(managed, last._replace(begun=now))
    # One client that hangs up must not cancel it for the others.
    return await asyncio.shield(last.answer)


def _lifetime(facts: ModelFacts) -> float:
    """In seconds. Free memory changes, and an upstream that was down comes back."""
    return 600 if facts.context else 30


def _renew(managed: ManagedModel, old: _Inquiry) -> None:
    """The old answer serves until the new one is there."""

    def replace(answer: "asyncio.Task[ModelFacts]") -> None:
        if _inquiries.get(managed) is old and not answer.cancelled():
            _inquiries[managed] = old._replace(answer=answer)

    _inquiries[managed] = old
    asyncio.create_task(_inquire(managed)).add_done_callback(replace)


async def _inquire(managed: ManagedModel) -> ModelFacts:
    settings, info = managed.settings, managed.info
    if managed.upstream:
        return await _of_upstream(managed.upstream, settings)
    if info is None:
        survey = await take_survey(managed.name, settings, managed.room(may_evict=True))
        info = survey.info if survey else None
    if info is None:
        return ModelFacts(context=settings.context)
    chat, _ = await asyncio.to_thread(chat_format, settings, info)
    return _facts(info, chat)


async def _of_upstream(upstream: "Upstream", settings: ModelSettings) -> ModelFacts:
    """What its own list says. Most lists say nothing of what a model is for, but its name does."""
    entry: dict[str, Any] = {}
    with suppress(GatewayError, ValidationError):
        listing = convert(await upstream.listing(_UPSTREAM_SECONDS), _Listing)
        entry = next((each for each in listing.data if each.get("id") == settings.source), {})
    sizes = (entry.get(name) for name in _CONTEXT_NAMES)
    context = next((size for size in sizes if type(size) is int and size > 0), None)
    stated = entry.get("capabilities")
    capabilities = [its for its in _PASSED_ON if isinstance(stated, list) and its in stated]
    if not capabilities:
        name = "embed" if settings.pooling else settings.source.lower()
        named = (its for pattern, its in _BY_NAME.items() if re.search(pattern, name))
        capabilities = [*next(named, ["completion", "chat", "tools"])]
    if _says_it_sees(entry) if settings.vision is None else settings.vision:
        capabilities.append("vision")
    return ModelFacts(
        task=next((task for task, its in _BY_TASK.items() if its == capabilities[0]), "generate"),
        backend="openai",
        context=settings.context or context,
        capabilities=tuple(capabilities),
    )


def _says_it_sees(entry: dict[str, Any]) -> bool:
    """As Hearthgate, Mistral and OpenRouter list it."""
    match entry:
        case {"capabilities": list(stated)}:
            return "vision" in stated
        case {"capabilities": {"vision": True}}:
            return True
        case {"architecture": {"input_modalities": list(kinds)}}:
            return "image" in kinds
    return False


def _facts(info: ModelInfo, own: ChatFormat) -> ModelFacts:
    capabilities = [its for task, its in _BY_TASK.items() if task in info.capabilities]
    capabilities += ["insert"] if info.task == "generate" and info.vocabulary.fill_in else []
    chat = own if info.task == "generate" else None
    reply = chat.reply if chat and not chat.problem else None
    capabilities += ["chat", "tools"] if reply else []
    capabilities += ["vision"] if reply and info.sees else []
    capabilities += ["thinking"] if reply and reply.thinking_style else []
    return ModelFacts(
        task=info.task,
        backend=info.backend,
        architecture=info.architecture,
        parameters=info.parameters or None,
        size_bytes=info.size_bytes,
        quantization=info.quantization,
        context=info.context or None,
        dimensions=info.dimensions,
        chat_template=chat.source if chat else None,
        tool_format=reply.tool_format.name if reply else None,
        thinking=reply.thinking_style if reply else None,
        voices=info.voices,
        capabilities=tuple(capabilities),
    )
