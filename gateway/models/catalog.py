"""The models being served, under all the names that they answer to."""

import asyncio
import logging
from collections.abc import Collection, Coroutine, Sequence
from typing import Any, NamedTuple, TypeVar

from backends.base import Task
from backends.errors import LoadError
from gateway.errors import GatewayError, quoted, unavailable
from gateway.models.adapters import NamedAdapter
from gateway.models.machine import Machine
from gateway.models.managed import ManagedModel, are_alike
from gateway.models.merging import merged
from gateway.settings import ModelSettings, Settings
from gateway.store.additions import Addition

log = logging.getLogger(__name__)

T = TypeVar("T")
MAX_ADAPTERS = 1024
_POLL_SECONDS = 0.05
_ROUTES = {
    "generate": "/v1/chat/completions or /v1/completions",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "transcribe": "/v1/audio/transcriptions",
    "translate": "/v1/audio/translations",
    "speak": "/v1/audio/speech",
}


class Target(NamedTuple):
    """What a name leads to."""

    id: str
    model: ManagedModel
    adapter: NamedAdapter | None = None

    @property
    def names(self) -> list[str]:
        return [self.id, *([] if self.adapter else self.model.aliases)]

    def may_serve(self, task: Task) -> bool:
        """Nothing is known of a model until it has been loaded, nor ever of an upstream."""
        return self.model.info is None or task in self.model.info.capabilities


def _unfitness(target: Target, task: Task) -> tuple[bool, ...]:
    return not target.may_serve(task), bool(target.model.upstream), target.model.info is None


class Catalog:
    def __init__(self, settings: Settings, additions: Sequence[Addition] = ()) -> None:
        self.machine = Machine(settings.server, settings.cluster.address)
        # `arrange` replaces these and never changes them, so a loop over one may wait.
        self.models: dict[str, ManagedModel] = {}
        self.adapters: dict[str, NamedAdapter] = {}
        # Why each of these additions is left out.
        self.not_served: dict[str, str] = {}
        # Models that are no longer listed, until their last requests have ended.
        self.leaving: dict[ManagedModel, asyncio.Task[None]] = {}
        self._errands: set[asyncio.Task[Any]] = set()
        self.arrange(settings, additions)

    def arrange(
        self,
        configured: Settings,
        additions: Sequence[Addition],
        tried: ManagedModel | NamedAdapter | None = None,
    ) -> list[ManagedModel]:
        """Lists these from now on, and returns the models that are new. What is unchanged stays.

        So does a configured local model whose settings differ: see `ManagedModel.change`.
        `tried` is one of the additions, which has been loaded already.
        """
        settings, not_served = merged(configured, additions)
        models = {
            id_: self._model_for(id_, each, id_ in configured.models, tried)
            for id_, each in settings.models.items()
        }
        adapters = {
            name: self._adapter_for(
                NamedAdapter(name, models[id_], self.machine.settings.adapter_folder, each), tried
            )
            for id_, model in settings.models.items()
            for name, each in model.adapters.items()
        }
        for adapter in set(self.adapters.values()) - set(adapters.values()):
            adapter.release()
        for managed in set(self.models.values()) - set(models.values()):
            self.retire(managed)
        for name, reason in not_served.items() - self.not_served.items():
            log.warning("%r was added while serving, but is left out: %s", name, reason)
        for id_, managed in models.items():
            managed.aliases = settings.models[id_].aliases
        newcomers = [each for each in models.values() if each not in self.machine.models]
        self.machine.models += newcomers
        self.configured, self.additions, self.not_served = configured, additions, not_served
        self.models, self.adapters, self._ids = models, adapters, settings.ids_by_name
        return newcomers

    def retire(self, managed: ManagedModel) -> asyncio.Task[None]:
        """Closes a model that is not listed, once its requests have ended."""

        async def close_when_idle() -> None:
            while managed.queue.total or managed.requests:
                await asyncio.sleep(_POLL_SECONDS)
            await managed.close("it was removed")
            self.machine.models.remove(managed)
            del self.leaving[managed]

        self.leaving[managed] = self.in_background(close_when_idle())
        return self.leaving[managed]

    def in_background(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """It is cancelled when the server stops."""
        self._errands.add(task := asyncio.create_task(work))
        task.add_done_callback(self._errands.discard)
        return task

    async def start(self) -> None:
        await self.preload(self.models.values())
        failures = {n: f"model {n!r}: {r.failure}" for n, r in self.models.items() if r.failure}
        if failures.keys() >= self.configured.models.keys():
            raise LoadError("; ".join(failures.values()))
        for failure in failures.values():
            log.error("cannot load %s", failure)
        self.machine.is_starting = False

    async def preload(self, models: Collection[ManagedModel]) -> None:
        """One at a time, so that progress bars do not overwrite each other."""
        for managed in models:
            if managed.settings.preload and not managed.upstream:
                await self._preload(managed)

    async def close(self) -> None:
        for errand in self._errands:
            errand.cancel()
        await asyncio.gather(*(managed.close() for managed in self.machine.models))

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
        return any(model.queue.holds_other_than(key_id) for model in self.machine.models)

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
        if name in self._ids and name not in self.adapters:
            message = f"The name {quoted(name)} is a model's. Choose another."
            raise GatewayError(message, param="lora_name", code="name_in_use")
        if name not in self.adapters and len(self.adapters) >= MAX_ADAPTERS:
            raise GatewayError(
                f"{MAX_ADAPTERS} adapters are loaded, which is the most. Unload one."
            )

    def has_name(self, name: str) -> bool:
        return self._lookup(name, None) is not None

    def addition_named(self, name: str) -> str:
        """What to take out of the store, for a model's id or source, a copy or an adapter."""
        added = {each.name for each in self.additions}
        if name in added or (name := self._as_listed(name)) in added:
            return name
        if (target := self.find(name)).id not in added:
            fix = "Take it out of the settings, and run `hearthgate reload`"
            message = f"{quoted(name)} comes from the server's settings. {fix}."
            raise GatewayError(message, kind="conflict", param="model", code="model_configured")
        if name in target.model.aliases:
            message = f"{quoted(name)} is an alias, and goes only with its model {target.id!r}."
            raise GatewayError(message, param="model")
        return target.id

    def _model_for(
        self, id_: str, settings: ModelSettings, is_configured: bool, tried: object
    ) -> ManagedModel:
        current = self.models.get(id_)
        if current and is_configured and not (current.upstream or settings.is_upstream):
            return current
        for each in (current, tried):
            if (
                isinstance(each, ManagedModel)
                and each.name == id_
                and are_alike(each.settings, settings)
            ):
                return each
        return ManagedModel(id_, settings, self.machine)

    def _adapter_for(self, new: NamedAdapter, tried: object) -> NamedAdapter:
        known = (self.adapters.get(new.name), tried)
        return next((a for a in known if isinstance(a, NamedAdapter) and a.is_like(new)), new)

    def _lookup(self, name: str, allowed: Collection[str] | None) -> Target | None:
        if not self._allows(allowed, id_ := self._id_of(name)):
            return None
        if id_ in self.adapters:
            return Target(id_, self.adapters[id_].base, self.adapters[id_])
        return Target(id_, self.models[id_]) if id_ in self.models else None

    def _id_of(self, name: str) -> str:
        name = self._as_listed(name)
        return name if name in self.adapters else self._ids.get(name, name)

    def _as_listed(self, name: str) -> str:
        """Ollama's clients add a tag to a name, and take it to other APIs' routes too."""
        forms = name, name.removesuffix(":latest"), f"{name}:latest"
        return next((each for each in forms if each in self.adapters or each in self._ids), name)

    def _allows(self, allowed: Collection[str] | None, id_: str) -> bool:
        return allowed is None or id_ in map(self._id_of, allowed)

    async def _preload(self, managed: ManagedModel) -> None:
        try:
            await managed.acquire()
        except LoadError:
            return
        for adapter in self.adapters.values():
            if adapter.base is managed and (problem := await adapter.try_out()):
                log.error("cannot load the adapter %r: %s", adapter.name, problem)
        managed.release()
