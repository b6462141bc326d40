"""The models being served, under all the names that they answer to."""

import asyncio
import logging
from collections.abc import Collection
from typing import NamedTuple

from backends.base import Task
from backends.errors import BackendError, LoadError
from gateway.errors import GatewayError, quoted, unavailable
from gateway.models.adapters import NamedAdapter
from gateway.models.machine import Machine
from gateway.models.managed import ManagedModel
from gateway.settings import Settings

log = logging.getLogger(__name__)

MAX_ADAPTERS = 1024
_ROUTES = {
    "generate": "/v1/chat/completions or /v1/completions",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
}


class Target(NamedTuple):
    """What a name leads to."""

    id: str
    model: ManagedModel
    adapter: NamedAdapter | None = None

    @property
    def names(self) -> list[str]:
        return [self.id, *([] if self.adapter else self.model.settings.aliases)]

    def may_serve(self, task: Task) -> bool:
        """Nothing is known of a model until it has been loaded, nor ever of an upstream."""
        return self.model.info is None or task in self.model.info.capabilities


def _unfitness(target: Target, task: Task) -> tuple[bool, ...]:
    return not target.may_serve(task), bool(target.model.upstream), target.model.info is None


class Catalog:
    def __init__(self, settings: Settings) -> None:
        self.machine = machine = Machine(settings.server, settings.cluster.address)
        self.models = {
            id_: ManagedModel(id_, each, machine) for id_, each in settings.models.items()
        }
        machine.models += self.models.values()
        self.adapters = {
            name: NamedAdapter(name, managed, settings.server.adapter_folder, each.path, each.scale)
            for managed in self.models.values()
            for name, each in managed.settings.adapters.items()
        }
        self._ids = settings.ids_by_name

    async def start(self) -> None:
        """One at a time, so that progress bars do not overwrite each other."""
        for managed in self.models.values():
            if managed.settings.preload and not managed.upstream:
                await self._preload(managed)
        failures = [f"model {n!r}: {r.failure}" for n, r in self.models.items() if r.failure]
        if len(failures) == len(self.models):
            raise LoadError("; ".join(failures))
        for failure in failures:
            log.error("cannot load %s", failure)
        self.machine.is_starting = False

    async def close(self) -> None:
        await asyncio.gather(*(managed.close() for managed in self.models.values()))

    def check_health(self) -> None:
        """The health check is public, so it names no model."""
        if self.machine.is_starting:
            raise unavailable("The server is loading its models. Try again shortly.")
        states = {managed.state for managed in self.models.values()}
        if "crashing" in states:
            waits = "and waits longer before each restart"
            raise unavailable(f"A model keeps crashing, {waits}; the server's log says why.")
        if "restarting" in states:
            raise unavailable("A model is restarting; the server's log says why.")
        if states == {"failed"}:
            raise unavailable("No model could be loaded; the server's log says why.")

    def permitted(self, allowed: Collection[str] | None) -> list[Target]:
        """What a key's list of names gives it. A model does not bring its adapters with it."""
        targets = [Target(id_, managed) for id_, managed in self.models.items()]
        targets += [Target(name, each.base, each) for name, each in self.adapters.items()]
        return [target for target in targets if self._allows(allowed, target.id)]

    def find(
        self, name: str | None, allowed: Collection[str] | None = None, task: Task | None = None
    ) -> Target:
        """With no name, the first model for the task, by default to generate, or else the first."""
        if name is None and (targets := self.permitted(allowed)):
            return min(targets, key=lambda each: _unfitness(each, task or "generate"))
        if target := self._lookup(name or "", allowed):
            return target
        offered = ", ".join(each for target in self.permitted(allowed) for each in target.names)
        problem = "does not exist" + ("" if allowed is None else ", or this key may not use it")
        advice = f"Use one of: {offered}" if offered else "None of its models is served here"
        message = f"The model {quoted(name or '')} {problem}. {advice}."
        raise GatewayError(message, kind="not_found", param="model", code="model_not_found")

    def fallbacks(self, name: str, allowed: Collection[str] | None) -> list[Target]:
        """Those of a model's fallbacks that the key may use."""
        first = self._lookup(name, allowed)
        names = first.model.settings.fallbacks if first and not first.adapter else []
        return [*filter(None, (self._lookup(each, allowed) for each in names))]

    def is_upstream(self, name: str, allowed: Collection[str] | None) -> bool:
        return bool((target := self._lookup(name, allowed)) and target.model.upstream)

    def serves_other_than(self, key_id: str) -> bool:
        return any(model.queue.holds_other_than(key_id) for model in self.models.values())

    def check_capable(
        self, target: Target, task: Task | None, allowed: Collection[str] | None
    ) -> None:
        if task and (info := target.model.info) and not target.may_serve(task):
            fitting = ", ".join(each.id for each in self.permitted(allowed) if each.may_serve(task))
            advice = (
                f"For this route use {fitting}" if fitting else "No model here serves this route"
            )
            routes = " and ".join(text for its, text in _ROUTES.items() if its in info.capabilities)
            message = f"The model {quoted(target.id)} serves {routes}. {advice}."
            raise GatewayError(message, param="model")

    def check_adapter_name(self, name: str, *, may_replace: bool) -> None:
        if name in self.adapters and not may_replace:
            message = f"The adapter {quoted(name)} is loaded. Unload it, or send `load_inplace`."
            raise GatewayError(message, param="lora_name", code="name_in_use")
        if name in self._ids:
            message = f"The name {quoted(name)} is a model's. Choose another."
            raise GatewayError(message, param="lora_name", code="name_in_use")
        if name not in self.adapters and len(self.adapters) >= MAX_ADAPTERS:
            raise GatewayError(
                f"{MAX_ADAPTERS} adapters are loaded, which is the most. Unload one."
            )

    def _lookup(self, name: str, allowed: Collection[str] | None) -> Target | None:
        if not self._allows(allowed, id_ := self._id_of(name)):
            return None
        if id_ in self.adapters:
            return Target(id_, self.adapters[id_].base, self.adapters[id_])
        return Target(id_, self.models[id_]) if id_ in self.models else None

    def _id_of(self, name: str) -> str:
        return name if name in self.adapters else self._ids.get(name, name)

    def _allows(self, allowed: Collection[str] | None, id_: str) -> bool:
        return allowed is None or id_ in map(self._id_of, allowed)

    async def _preload(self, managed: ManagedModel) -> None:
        try:
            served = await managed.acquire()
        except LoadError:
            return
        for adapter in [each for each in self.adapters.values() if each.base is managed]:
            try:
                await served.load_adapter(adapter.spec)
            except BackendError as error:
                log.error("cannot load the adapter %r: %s", adapter.name, error)
        managed.release()
