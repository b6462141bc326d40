"""The models being served, under all the names that they answer to."""

import asyncio
import logging
import time
from collections.abc import Collection
from contextlib import suppress

from backends.base import Backend, Event, Grammar, Inspect, Load, ModelInfo, Task
from backends.errors import LoadError, UnavailableError
from backends.escaping import Escaper
from backends.worker import Worker
from gateway.chat.prompt import ChatFormat
from gateway.errors import APIError, quoted, unavailable
from gateway.queue import Queue
from gateway.settings import ModelSettings, Settings

log = logging.getLogger(__name__)

_INSPECT_SECONDS = 1
_ROUTES = {"generate": "/v1/chat/completions or /v1/completions", "embed": "/v1/embeddings"}


class ServedModel:
    def __init__(
        self, name: str, settings: ModelSettings, backend: Backend, info: ModelInfo
    ) -> None:
        self.name = name
        self.settings = settings
        self.backend = backend
        self.info = info
        self.created = int(time.time())
        self.queue = Queue(info.max_running + settings.max_queue)
        self.load = Load()
        self._inspection: asyncio.Event | None = None
        self.escaper = Escaper(info.vocabulary.control_tokens)
        template = settings.chat_template or info.chat_template
        self.chat = ChatFormat(
            template, info.vocabulary, self.escaper, settings.tool_format, settings.describe_schema
        )
        if settings.chat_template and self.chat.problem:
            raise LoadError(f"its `chat_template` setting {self.chat.problem}")
        if settings.overflow == "truncate" and info.task != "embed":
            raise LoadError('`overflow = "truncate"` is for embedding models')

    async def inspect(self) -> None:
        """Bring `load` up to date. An engine answers between steps, so a long one leaves it."""

        def take(event: Event) -> None:
            self.load, self._inspection = event.load or Load(), None
            answered.set()

        answered = self._inspection or asyncio.Event()
        with suppress(TimeoutError, UnavailableError):
            async with asyncio.timeout(_INSPECT_SECONDS):
                if self._inspection is None:
                    await self.backend.submit(Inspect(), take)
                    self._inspection = answered
                await answered.wait()

    async def warm_grammars(self) -> None:
        """The first grammar indexes the vocabulary, which would pause every running stream."""
        if self.info.task == "generate":
            done = asyncio.Event()
            await self.backend.submit(
                Grammar('start: "a"', self.chat.markers), lambda _: done.set()
            )
            await done.wait()


class Catalog:
    def __init__(self, settings: Settings) -> None:
        server = settings.server
        self._settings = settings.models
        self._backends: dict[str, Backend] = {
            name: Worker(name, model, server.home, server.log_level, server.log_format)
            for name, model in settings.models.items()
        }
        self._ids = settings.ids_by_name
        self.models: dict[str, ServedModel] = {}

    async def start(self) -> None:
        """One at a time, so that progress bars do not overwrite each other."""
        for name, backend in self._backends.items():
            settings = self._settings[name]
            log.info("%s: loading %s", name, settings.source)
            try:
                model = ServedModel(name, settings, backend, await backend.start())
            except LoadError as error:
                raise LoadError(f"model {name!r}: {error}") from error
            await model.warm_grammars()
            self.models[name] = model

    async def close(self) -> None:
        await asyncio.gather(*(backend.close() for backend in self._backends.values()))

    def check_loaded(self) -> None:
        if len(self.models) < len(self._backends):
            raise unavailable("The server is loading its models. Try again shortly.")

    def check_health(self) -> None:
        self.check_loaded()
        for backend in self._backends.values():
            if backend.state != "ready":
                # The health check is public, so it names no model.
                raise unavailable(f"A model is {backend.state}; the server's log says why.")

    def permitted(self, allowed: Collection[str] | None) -> list[str]:
        """The ids of the models that a key's list of names gives it."""
        if allowed is None:
            return list(self._settings)
        ids = {self._ids.get(name) for name in allowed}
        return [id_ for id_ in self._settings if id_ in ids]

    def find(
        self, name: str | None, task: Task | None = None, allowed: Collection[str] | None = None
    ) -> ServedModel:
        """With no name, the first model that generates, or else the first."""
        ids = self.permitted(allowed)
        if name is None and ids:
            self.check_loaded()
            name = min(ids, key=lambda id_: self.models[id_].info.task != "generate")
        if name is None or self._ids.get(name) not in ids:
            raise self._not_found(name or "", ids, is_restricted=allowed is not None)
        if self._ids[name] not in self.models:
            self.check_loaded()
        model = self.models[self._ids[name]]
        if task not in (None, model.info.task):
            fitting = [n for n, each in self.models.items() if each.info.task == task and n in ids]
            advice = (
                f"For this route use {', '.join(fitting)}"
                if fitting
                else "No model here serves this route"
            )
            message = f"The model {quoted(name)} serves {_ROUTES[model.info.task]}. {advice}."
            raise APIError(message, param="model")
        return model

    def _not_found(self, name: str, ids: list[str], *, is_restricted: bool) -> APIError:
        offered = ", ".join(each for id_ in ids for each in (id_, *self._settings[id_].aliases))
        problem = "does not exist" + (", or this key may not use it" if is_restricted else "")
        advice = f"Use one of: {offered}" if ids else "None of its models is served here"
        message = f"The model {quoted(name)} {problem}. {advice}."
        return APIError(message, status=404, param="model", code="model_not_found")
