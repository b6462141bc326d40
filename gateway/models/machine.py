"""Shares the machine's memory and cores among the models."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

from backends.base import Backend
from backends.errors import LoadError
from backends.system.hardware import usable_cores
from gateway.models.managed import ManagedModel, NoRoomError
from gateway.settings import ServerSettings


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

    @property
    def memory_bytes(self) -> int:
        return sum(managed.memory_bytes for managed in self.models)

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

    @asynccontextmanager
    async def room_for(self, newcomer: ManagedModel, backend: Backend) -> AsyncIterator[None]:
        """Until a model has been loaded once, the size of its files is all that is known."""
        if self.settings.memory_budget is None or self.ray_address:
            yield
            return
        guess = newcomer.info.memory_bytes if newcomer.info else await backend.fetch()
        async with self._loading:
            await self._make_room(guess, self.settings.memory_budget)
            yield
            assert newcomer.info is not None
            await self._make_room(newcomer.info.memory_bytes, self.settings.memory_budget)

    async def unload_when_idle(self, managed: ManagedModel) -> None:
        """Raises TimeoutError if its requests outlast the wait."""
        with managed.held_back():
            await self.wait_until_idle(managed)
            await managed.unload()

    async def wait_until_idle(self, managed: ManagedModel) -> None:
        async with asyncio.timeout(self.settings.unload_wait_seconds):
            while managed.users:
                await self.next_change()

    async def _make_room(self, needed: int, budget: int) -> None:
        if needed > budget:
            sizes = f"{needed / 1e6:,.0f} MB, and `memory_budget` is {budget / 1e6:,.0f} MB"
            raise LoadError(f"it needs {sizes}")
        patience = self.settings.unload_wait_seconds
        try:
            async with asyncio.timeout(patience):
                await self._evict_down_to(budget - needed)
        except TimeoutError:
            raise NoRoomError(
                f"the models that fill `memory_budget` were busy for {patience:g} s"
            ) from None

    async def _evict_down_to(self, most: int) -> None:
        with ExitStack() as holds:
            while self.memory_bytes > most:
                leavers = self._choose_leavers(self.memory_bytes - most)
                # Those that an earlier round chose may no longer have to go.
                earlier = holds.pop_all()
                for managed in leavers:
                    holds.enter_context(managed.held_back())
                earlier.close()
                if any(managed.users for managed in leavers):
                    await self.next_change()
                else:
                    await asyncio.gather(*(managed.unload() for managed in leavers))

    def _choose_leavers(self, excess: int) -> list[ManagedModel]:
        """Idle before busy, and least recently used first. None goes that does not have to."""
        present = [each for each in self.models if each.memory_bytes]
        # One that is already being waited for stays the choice, or busy ones would take turns.
        leavers = sorted(present, key=lambda r: (r.users > 0, r.state != "unloading", r.last_used))
        for managed in reversed(leavers[:]):
            if sum(each.memory_bytes for each in leavers) - managed.memory_bytes >= excess:
                leavers.remove(managed)
        return leavers
