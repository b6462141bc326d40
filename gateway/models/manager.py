"""Adds, copies and removes models and adapters while serving. It knows nothing of HTTP.

Each change is written to the store, and the catalog is then arranged by what the store holds. A
gateway that shares the store does the second step when it sees the first.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from typing import Any

from backends.artifacts.sources import Source
from backends.artifacts.storage import stored_sources
from backends.errors import LoadError
from gateway.errors import GatewayError, quoted, unavailable
from gateway.models import files
from gateway.models.adapters import NamedAdapter
from gateway.models.allowed import check_name, settings_from
from gateway.models.catalog import Catalog
from gateway.models.files import Progress
from gateway.models.managed import ManagedModel, NoRoomError, are_alike
from gateway.settings import ModelSettings
from gateway.store import additions
from gateway.store.additions import Addition
from gateway.store.threaded import ThreadedStore

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5


class ModelManager:
    def __init__(self, catalog: Catalog, store: ThreadedStore) -> None:
        self.catalog = catalog
        # How far each model that is being added has come.
        self.adding: dict[str, Progress] = {}
        self._store = store
        # Or an older reading of the store could be applied after a newer one.
        self._in_turn = asyncio.Lock()

    def add(self, id_: str, fields: dict[str, Any]) -> AsyncIterator[Progress]:
        """The model is listed once this has been read to its end. Stopping sooner abandons it.

        What is wrong with the name or the settings is raised at once, before any progress.
        """
        check_name(id_, "id")
        settings = settings_from(fields, self.catalog.machine.settings)
        self._check_new(id_, settings)
        return self._add(additions.new(id_, "model", fields), settings)

    async def copy(self, name: str, new_name: str) -> None:
        """A second name for the same worker."""
        check_name(new_name, "id")
        if (target := self.catalog.find(name)).adapter:
            raise GatewayError(f"{quoted(name)} is an adapter. Load it again under the new name.")
        if new_name not in target.names:
            self._check_free(new_name, "id")
            await self._change(additions.put, additions.new(new_name, "copy", {}, target.id))

    async def remove(self, name: str, delete_files: bool = False) -> int:
        """Returns once its running requests have ended, with the bytes that were freed on disk."""
        await self._change()
        name = self.catalog.addition_named(name)
        managed = self.catalog.models.get(name)
        # An addition whose name the settings have taken has no copies or adapters of its own.
        is_hidden = name in self.catalog.configured.models
        await self._change(additions.remove, name, not is_hidden)
        log.info("%s: removed", name)
        if managed is None or managed not in self.catalog.leaving:
            return 0
        await asyncio.wait([self.catalog.leaving[managed]])
        return await self._free(files.sources_of([managed.settings])) if delete_files else 0

    async def add_adapter(self, row: Addition, tried: NamedAdapter, may_replace: bool) -> None:
        await self._change(additions.put, row, may_replace, tried=tried)

    async def remove_adapter(self, name: str) -> None:
        if self._forget_configured_adapter(name):
            await self._change()
        else:
            await self._change(additions.remove, name)

    async def keep_in_step(self) -> None:
        """With the other gateways on the store, and with `hearthgate rm`."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            # The ledger reports a store that cannot be reached.
            with suppress(GatewayError):
                if await self._store.read(additions.ids) != {a.id for a in self.catalog.additions}:
                    await self._change()

    async def _add(self, row: Addition, settings: ModelSettings) -> AsyncIterator[Progress]:
        while row.name in self.adding:
            yield self.adding[row.name]
            await asyncio.sleep(POLL_SECONDS)
        if not self._check_new(row.name, settings):
            return
        machine, sources = self.catalog.machine, files.sources_of([settings])
        machine.models.append(candidate := ManagedModel(row.name, settings, machine))
        self.adding[row.name] = Progress("loading")
        try:
            sources = await asyncio.to_thread(files.missing, sources, machine.settings.home)
            # Its files may be here under another name, with or without a quantisation.
            earlier = await asyncio.to_thread(stored_sources, machine.settings.home)
            yield self.adding[row.name]
            async for progress in files.load(candidate):
                self.adding[row.name] = progress
                yield progress
            self._check_new(row.name, settings)
            await self._change(additions.put, row, tried=candidate)
            log.info("%s: added", row.name)
        except NoRoomError as error:
            raise unavailable(f"The model {quoted(row.name)} was not added: {error}.") from error
        except LoadError as error:
            # A download that broke off can go on from there, as can one that a shutdown ended.
            if not (self.adding[row.name].is_part_way or candidate.is_closed):
                await self._free(sources, but_for=candidate, spared=earlier)
            message = f"The model {quoted(row.name)} was not added: {error}."
            raise GatewayError(message, param="source", code="invalid_model") from error
        finally:
            del self.adding[row.name]
            if self.catalog.models.get(row.name) is not candidate:
                self.catalog.retire(candidate)

    def _check_new(self, id_: str, settings: ModelSettings) -> bool:
        """False if it has been added already, just so."""
        known = self.catalog.models.get(id_)
        is_added = known and id_ not in self.catalog.configured.models
        has_names = known and set(settings.aliases) <= {id_, *known.aliases}
        if known and is_added and has_names and are_alike(known.settings, settings):
            return False
        self._check_free(id_, "id")
        for alias in settings.aliases:
            self._check_free(alias, "aliases")
        for name in settings.fallbacks:
            if not self.catalog.has_name(name):
                message = f"`fallbacks` names {quoted(name)}, which is not a model."
                raise GatewayError(message, param="fallbacks")
        return True

    def _check_free(self, name: str, param: str) -> None:
        if self.catalog.has_name(name):
            problem = f"is taken by the model {self.catalog.find(name).id!r}"
        elif any(each.name == name for each in self.catalog.additions):
            problem = "was added earlier, though it is not served here"
        else:
            return
        message = f"The name {quoted(name)} {problem}. Choose another, or remove that first."
        raise GatewayError(message, kind="conflict", param=param, code="name_in_use")

    def _forget_configured_adapter(self, name: str) -> bool:
        """Until the settings are next read."""
        models = self.catalog.configured.models.values()
        return any(model.adapters.pop(name, None) for model in models)

    async def _change(
        self,
        action: Callable[..., None] | None = None,
        *arguments: Any,
        tried: ManagedModel | NamedAdapter | None = None,
    ) -> None:
        catalog = self.catalog
        async with self._in_turn:
            if action:
                await self._store.write(action, *arguments)
            rows = await self._store.read(additions.read)
            if isinstance(tried, NamedAdapter):
                self._forget_configured_adapter(tried.name)
            newcomers = catalog.arrange(catalog.configured, rows, tried)
        catalog.in_background(catalog.preload(newcomers))

    async def _free(
        self,
        sources: list[Source],
        but_for: ManagedModel | None = None,
        spared: Iterable[Source] = (),
    ) -> int:
        machine = self.catalog.machine
        others = [each.settings for each in machine.models if each is not but_for]
        return await asyncio.to_thread(files.free, sources, others, machine.settings.home, spared)
