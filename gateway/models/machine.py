"""Shares the machine's memory and cores among the models."""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, asynccontextmanager
from typing import NamedTuple

from backends.base import Backend, ModelInfo
from backends.errors import LoadError
from backends.planning.room import Room
from backends.process.surveyor import take_survey
from backends.system.hardware import held_memory, usable_cores
from gateway.models.managed import ManagedModel, NoRoomError
from gateway.settings import ServerSettings

log = logging.getLogger(__name__)


class Footprint(NamedTuple):
    """Bytes of main memory and of the GPUs' own, which cannot stand in for each other."""

    host: int
    gpu: int

    @classmethod
    def of(cls, info: ModelInfo) -> "Footprint":
        return cls(info.memory_bytes - info.gpu_bytes, info.gpu_bytes)

    def less(self, other: "Footprint") -> "Footprint":
        return Footprint(self.host - other.host, self.gpu - other.gpu)


class Machine:
    def __init__(self, settings: ServerSettings, ray_address: str | None = None) -> None:
        self.settings = settings
        # With one, the models take none of this machine's memory or cores but what Ray gives.
        self.ray_address = ray_address
        self.models: list[ManagedModel] = []
        self.is_starting = True
        self._cores = usable_cores()
        self._change = asyncio.Event()
        # Under a budget one model loads at a time, or two would count on the same room.
        self._loading = asyncio.Lock()
        # What the GPUs can hold of our models, once a survey has seen them.
        self._gpu_room = 0

    @property
    def memory_bytes(self) -> int:
        return sum(managed.memory_bytes for managed in self.models)

    @property
    def gpu_bytes(self) -> int:
        return _total(self.models).gpu

    async def next_change(self) -> None:
        await self._change.wait()

    def announce_change(self) -> None:
        """A model has fallen idle, has gone, or takes requests again."""
        self._change.set()
        self._change.clear()
        self.share_cores()

    def share_cores(self) -> None:
        """Compute threads spin while they wait for each other, so more than the cores is ruin."""
        if len(self.models) < 2 or self.ray_address:
            return
        busy = [r for r in self.models if r.users and r.served and r.served.info.device == "cpu"]
        sharing = [each for each in busy if each.settings.threads is None]
        cores = self._cores - sum(
            (each.settings.threads or 0) * each.settings.replicas for each in busy
        )
        for at, managed in enumerate(sharing):
            share, left_over = divmod(cores, len(sharing))
            if managed.served:
                managed.served.use_threads(max(1, share + (at < left_over)))

    def room(self, newcomer: ManagedModel, *, may_evict: bool = False) -> Room:
        """What its planner must know of the others. `may_evict` counts what they would give up."""
        budget, home = self.settings.memory_budget, str(self.settings.home)
        gpu_budget = self.settings.gpu_memory_budget or budget
        others = [each for each in self.models if each is not newcomer and not each.upstream]
        held = _total(others)
        # Under a budget, a model's plan must not depend on which others happen to be loaded.
        to_come = [each for each in others if gpu_budget or not each.memory_bytes]
        return Room(
            home=home,
            budget=budget and int(budget),
            gpu_budget=gpu_budget and int(gpu_budget),
            yielding=held_memory() if budget and may_evict else 0,
            gpu_yielding=held.gpu if gpu_budget and may_evict else 0,
            promised=0 if budget or not held.host else max(0, held.host - held_memory()),
            neighbours=tuple(each.settings.parsed_source for each in to_come),
            copies=newcomer.settings.replicas,
        )

    @asynccontextmanager
    async def room_for(self, newcomer: ManagedModel, backend: Backend) -> AsyncIterator[None]:
        if not (self.settings.memory_budget or self.settings.gpu_memory_budget) or self.ray_address:
            yield
        else:
            guess = (
                Footprint.of(newcomer.info)
                if newcomer.info
                else await self._guess(newcomer, backend)
            )
            async with self._loading:
                await self._make_room(guess)
                yield
                assert newcomer.info is not None
                await self._make_room(Footprint.of(newcomer.info))
        if newcomer.info and newcomer.info.plan:
            log.info("%s: %s", newcomer.name, ". ".join(newcomer.info.plan.reasons))

    async def unload_when_idle(self, managed: ManagedModel) -> None:
        """Raises TimeoutError if its requests outlast the wait."""
        with managed.held_back():
            await self.wait_until_idle(managed)
            await managed.unload()

    async def wait_until_idle(self, managed: ManagedModel) -> None:
        async with asyncio.timeout(self.settings.unload_wait_seconds):
            while managed.users:
                await self.next_change()

    async def _guess(self, newcomer: ManagedModel, backend: Backend) -> Footprint:
        """For a first load. Of a plug-in's model, the size of its files is all that is known."""
        size, settings = await backend.fetch(), newcomer.settings
        survey = await take_survey(newcomer.name, settings, self.room(newcomer, may_evict=True))
        if survey and survey.refusal:
            raise LoadError(survey.refusal)
        if not (survey and survey.info.plan):
            return Footprint(size, 0)
        if settings.replicas == 1:
            self._gpu_room = max(self._gpu_room, survey.gpu_room)
        host, gpu = survey.info.plan.host_bytes, survey.info.gpu_bytes
        return Footprint(host * settings.replicas, gpu * settings.replicas)

    async def _make_room(self, needed: Footprint) -> None:
        host_budget = self.settings.memory_budget or sys.maxsize
        gpu_budget = self.settings.gpu_memory_budget or host_budget
        gpu_setting = "gpu_memory_budget" if self.settings.gpu_memory_budget else "memory_budget"
        for size, budget, name in zip(
            needed, (host_budget, gpu_budget), ("memory_budget", gpu_setting), strict=True
        ):
            if size > budget:
                raise LoadError(
                    f"it needs {size / 1e6:,.0f} MB, and `{name}` is {budget / 1e6:,.0f} MB"
                )
        # A budget may be more than the GPUs have, above all one that was meant for main memory.
        gpu_budget = min(
            gpu_budget, max(self._gpu_room, needed.gpu) if self._gpu_room else sys.maxsize
        )
        patience = self.settings.unload_wait_seconds
        try:
            async with asyncio.timeout(patience):
                await self._evict_down_to(Footprint(host_budget, gpu_budget).less(needed))
        except TimeoutError:
            raise NoRoomError(
                f"the models that fill `memory_budget` were busy for {patience:g} s"
            ) from None

    async def _evict_down_to(self, most: Footprint) -> None:
        with ExitStack() as holds:
            while leavers := self._choose_leavers(_total(self.models).less(most)):
                # Those that an earlier round chose may no longer have to go.
                earlier = holds.pop_all()
                for managed in leavers:
                    holds.enter_context(managed.held_back())
                earlier.close()
                if any(managed.users for managed in leavers):
                    await self.next_change()
                else:
                    await asyncio.gather(*(managed.unload() for managed in leavers))

    def _choose_leavers(self, excess: Footprint) -> list[ManagedModel]:
        """Idle before busy, and least recently used first. None goes that does not have to."""
        present = [each for each in self.models if each.memory_bytes]
        # One that is already being waited for stays the choice, or busy ones would take turns.
        leavers = sorted(present, key=lambda r: (r.users > 0, r.state != "unloading", r.last_used))
        for managed in reversed(leavers[:]):
            if max(excess.less(_total(each for each in leavers if each is not managed))) <= 0:
                leavers.remove(managed)
        return leavers


def _total(models: Iterable[ManagedModel]) -> Footprint:
    sizes = [Footprint.of(each.info) for each in models if each.info and each.memory_bytes]
    return Footprint(sum(size.host for size in sizes), sum(size.gpu for size in sizes))
