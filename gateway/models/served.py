"""A model while it is loaded."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from backends.base import (
    Adapter,
    Backend,
    Event,
    Grammar,
    Inspect,
    Load,
    ModelInfo,
    Request,
    ShareCores,
)
from backends.errors import BackendError, LoadError
from backends.escaping import Escaper
from gateway.chat.formats.registry import FOREIGN
from gateway.chat.prompt import ChatFormat
from gateway.chat.quoting import reserved
from gateway.models.job import Job
from gateway.settings import ModelSettings

log = logging.getLogger(__name__)

_INSPECT_SECONDS = 1
_WARM_UP_DELAY_SECONDS = 0.25


def chat_format(settings: ModelSettings, info: ModelInfo) -> tuple[ChatFormat, Escaper]:
    template = settings.chat_template or info.chat_template
    for_tools = None if settings.chat_template else info.tool_template
    escaper = Escaper(reserved(info.vocabulary, (template or "") + (for_tools or "")))
    options = settings.tool_format, settings.describe_schema, for_tools
    return ChatFormat(template, info.vocabulary, escaper, *options), escaper


class ServedModel:
    def __init__(
        self, name: str, settings: ModelSettings, backend: Backend, info: ModelInfo
    ) -> None:
        self.name = name
        self.settings = settings
        self.backend = backend
        self.load = Load()
        self.describe(info)
        self._inspection: asyncio.Task[None] | None = None
        self._errands: set[asyncio.Task[None]] = set()
        self._adapters: set[str] = set()
        # Beside the count of restarts, since a new process has forgotten it.
        self._threads = (0, 0)
        self._check_settings()

    def describe(self, info: ModelInfo) -> None:
        settings, self.info = self.settings, info
        self.defaults = info.sampling_defaults | settings.defaults.model_dump(exclude_none=True)
        self.chat, self.escaper = chat_format(settings, info)
        if self.chat.reply.is_foreign:
            log.warning("%s: %s", self.name, FOREIGN)
        elif settings.chat_template or info.chat_template:
            log.info("%s: replies have %s", self.name, self.chat.reply)

    async def ask(self, request: Request) -> Event:
        """For a request that is answered in one event."""
        await (job := Job(self.backend)).submit(request)
        return await job.next()

    def tell(self, request: Request) -> None:
        """For a request whose answer does not matter, nor whether the worker lives to give it."""

        async def errand() -> None:
            with suppress(BackendError):
                await self.ask(request)

        self._errands.add(task := asyncio.create_task(errand()))
        task.add_done_callback(self._errands.discard)

    def warm_grammars(self, is_busy: Callable[[], bool]) -> None:
        """The first grammar indexes the vocabulary, which pauses every running stream.

        So one is sent when there are none, after a moment in which a waiting request can start.
        """

        def send_if_idle() -> None:
            if is_busy():
                self.warm_grammars(is_busy)
            else:
                self.tell(Grammar('start: "a"', self.chat.reply.markers, is_warm_up=True))

        if "generate" in self.info.capabilities:
            asyncio.get_running_loop().call_later(_WARM_UP_DELAY_SECONDS, send_if_idle)

    async def load_adapter(self, adapter: Adapter) -> None:
        if adapter.key not in self._adapters:
            await self.ask(adapter)
            self._adapters.add(adapter.key)

    def use_threads(self, count: int) -> None:
        if (self.backend.restarts, count) != self._threads:
            self._threads = self.backend.restarts, count
            self.tell(ShareCores(count))

    async def inspect(self) -> None:
        """Bring `load` up to date. An engine answers between steps, so a long one leaves it."""

        async def update() -> None:
            with suppress(BackendError):
                self.load = (await self.ask(Inspect())).load or Load()

        if self._inspection is None or self._inspection.done():
            self._inspection = asyncio.create_task(update())
        await asyncio.wait([self._inspection], timeout=_INSPECT_SECONDS)

    def _check_settings(self) -> None:
        settings, info = self.settings, self.info
        if settings.chat_template and self.chat.problem:
            raise LoadError(f"its `chat_template` setting {self.chat.problem}")
        if settings.overflow == "shift" and "generate" not in info.capabilities:
            raise LoadError('`overflow = "shift"` is for models that generate')
        if (settings.anchor_tokens or 0) > info.context // 2:
            raise LoadError(f"`anchor_tokens` can be at most half the context of {info.context}")
