"""What the gateway tells a worker of the other models on the machine."""

import os

import msgspec

from backends.artifacts.sources import Source
from backends.system.ipc import ROOM_VARIABLE


class Room(msgspec.Struct, frozen=True, kw_only=True):
    """It travels in the environment, as the choice of GPUs does, and so reaches every rank."""

    home: str = ""
    budget: int | None = None
    gpu_budget: int | None = None
    # What loaded models hold, and would give up for this one.
    yielding: int = 0
    gpu_yielding: int = 0
    # See `Memory`.
    promised: int = 0
    neighbours: tuple[Source, ...] = ()
    copies: int = 1
    gpu_copies: int = 1

    def environment(self) -> dict[str, str]:
        return {ROOM_VARIABLE: msgspec.json.encode(self).decode()}


def given_room() -> Room:
    return msgspec.json.decode(os.environ.get(ROOM_VARIABLE, "{}"), type=Room)
