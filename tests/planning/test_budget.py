"""The budget, with models that are only their sizes."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from backends.errors import LoadError
from gateway.models.machine import Machine
from gateway.settings import ServerSettings

GB = 10**9


class Sized:
    users, state, served, held_back = 0, "ready", None, nullcontext

    def __init__(self, name, host, gpu):
        self.name, self.last_used, self.memory_bytes = name, ord(name), (host + gpu) * GB
        self.info = SimpleNamespace(memory_bytes=self.memory_bytes, gpu_bytes=gpu * GB, plan=None)

    async def unload(self):
        self.memory_bytes = 0


def stayers(host, gpu, **budgets):
    """Of four, with the least recently used first, when a newcomer of this size is loaded."""
    machine = Machine(ServerSettings(**budgets))
    machine.models += [Sized("a", 4, 0), Sized("b", 1, 6), Sized("c", 3, 0), Sized("d", 1, 3)]

    async def load():
        async with machine.room_for(Sized("n", host, gpu), None):
            return "".join(each.name for each in machine.models if each.memory_bytes)

    return asyncio.run(load())


@pytest.mark.parametrize(
    ("host", "gpu", "budgets", "expected"),
    [
        (1, 1, {"memory_budget": "10GB"}, "abcd"),
        (1, 5, {"memory_budget": "10GB"}, "acd"),
        (4, 0, {"memory_budget": "10GB"}, "bcd"),
        (5, 5, {"memory_budget": "10GB"}, "cd"),
        (1, 11, {"memory_budget": "10GB", "gpu_memory_budget": "20GB"}, "abcd"),
        (99, 9, {"gpu_memory_budget": "10GB"}, "ac"),
    ],
)
def test_a_model_goes_only_if_it_holds_the_memory_that_is_short(host, gpu, budgets, expected):
    assert stayers(host, gpu, **budgets) == expected


def test_spare_main_memory_does_not_stand_in_for_a_gpus():
    with pytest.raises(LoadError, match="11,000 MB, and `gpu_memory_budget` is 10,000 MB"):
        stayers(1, 11, memory_budget="99GB", gpu_memory_budget="10GB")
