"""The models being served, under all the names that they answer to."""

import asyncio
import logging
import time

from backends.base import Backend, Grammar, ModelInfo, Task
from backends.errors import LoadError
from backends.escaping import Escaper
from backends.sources import Source
from backends.worker import Worker
from gateway.chat.prompt import ChatFormat
from gateway.errors import APIError, quoted, unavailable
from gateway.settings import ModelSettings, Settings

log = logging.getLogger(__name__)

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
        self.in_flight = 0
        self.escaper = Escaper(info.vocabulary.control_tokens)
        template = settings.chat_template or info.chat_template
        self.chat = ChatFormat(
            template, info.vocabulary, self.escaper, settings.tool_format, settings.describe_schema
        )
        if settings.chat_template and self.chat.problem:
            raise LoadError(f"its `chat_template` setting {self.chat.problem}")
        if settings.overflow == "truncate" and info.task != "embed":
            raise LoadError('`overflow = "truncate"` is for embedding models')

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
            name: Worker(name, model, server.home, server.log_level)
            for name, model in settings.models.items()
        }
        self._ids = _ids_by_name(settings.models)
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

    def find(self, name: str | None, task: Task | None = None) -> ServedModel:
        """With no name, the first model that generates, or else the first."""
        if name is None:
            self.check_loaded()
            return min(self.models.values(), key=lambda model: model.info.task != "generate")
        if name not in self._ids:
            offered = [n for id_, model in self._settings.items() for n in (id_, *model.aliases)]
            message = f"The model {quoted(name)} does not exist. Use one of: {', '.join(offered)}."
            raise APIError(message, status=404, param="model", code="model_not_found")
        if self._ids[name] not in self.models:
            self.check_loaded()
        model = self.models[self._ids[name]]
        if task not in (None, model.info.task):
            fitting = [each.name for each in self.models.values() if each.info.task == task]
            advice = (
                f"For this route use {', '.join(fitting)}"
                if fitting
                else "No model here serves this route"
            )
            message = f"The model {quoted(name)} serves {_ROUTES[model.info.task]}. {advice}."
            raise APIError(message, param="model")
        return model


def _ids_by_name(models: dict[str, ModelSettings]) -> dict[str, str]:
    """A model also answers to its source, whole or shortened, if no other model claims that."""
    ids = {name: id_ for id_, model in models.items() for name in (id_, *model.aliases)}
    for id_, model in models.items():
        source = Source.parse(model.source)
        for name in (model.source, source.location, source.name):
            ids.setdefault(name, id_)
    return ids
