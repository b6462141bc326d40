"""Takes slots back to earlier lengths, even where the runtime alone cannot.

A recurrent state holds only the present, and a sliding window only the last tokens. A checkpoint
is a copy of those at one length. The keys and values of the other layers stay in the slot.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

from backends.engine.marks import LIKELY
from backends.engine.runtime import Resumes, Runtime, Saved
from backends.errors import BackendError

log = logging.getLogger(__name__)

MOST_IN_A_SLOT = 32
# As a chance: it serves only until the slot's next checkpoint.
PASSING = 0.0


@dataclass(eq=False)
class Checkpoint:
    """A slot shares it with those that are forked from it."""

    length: int
    saved: Saved
    chance: float
    # How many checkpoints had been taken when a request last started from a slot that has it.
    used_at: int


class Checkpoints:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._resumes = cast(Resumes, runtime)
        self.needed = isinstance(runtime, Resumes) and runtime.needs_checkpoints
        self.budget = self._resumes.checkpoint_bytes if self.needed else 0
        self._slots: dict[int, list[Checkpoint]] = {}
        self._taken = 0

    @property
    def size_bytes(self) -> int:
        return sum(each.saved.nbytes for each in self._distinct())

    def of(self, slot: int) -> list[Checkpoint]:
        """The shortest first."""
        return self._slots.get(slot, [])

    def furthest(self, slot: int, length: int) -> int:
        """The most tokens, up to `length`, from which the slot can go on."""
        if length and self._runtime.can_resume(slot, length):
            return length
        return max((each.length for each in self._up_to(slot, length)), default=0)

    def fork(self, source: int, target: int, length: int) -> None:
        """At a length that `furthest` gave. After an error, `target` is empty."""
        kept = self._up_to(source, length)
        if not kept or self._runtime.can_resume(source, length):
            self._runtime.fork(source, target, length)
        else:
            self._resumes.resume(source, target, length, kept[-1].saved)
        self._slots[target] = kept
        for each in kept:
            each.used_at = self._taken

    def truncate(self, slot: int, length: int) -> None:
        """To a length that `furthest` gave. After an error, the slot is empty."""
        kept = self._up_to(slot, length)
        self._slots.pop(slot, None)
        if not kept or self._runtime.can_resume(slot, length):
            self._runtime.truncate(slot, length)
        else:
            self._resumes.resume(slot, slot, length, kept[-1].saved)
        self._slots[slot] = kept

    def take(self, slot: int, length: int, chance: float) -> None:
        """Of a slot that holds `length` tokens."""
        if self.budget and all(each.length != length for each in self.of(slot)):
            try:
                self.add(slot, length, self._resumes.checkpoint(slot), chance)
            except (BackendError, MemoryError) as error:
                # No reply depends on it.
                log.warning("cannot take a checkpoint: %r", error)

    def adopt(self, slot: int, length: int, saved: Saved) -> None:
        """Let a slot whose tokens were restored go on from `length`. An error leaves it empty."""
        self._resumes.resume(slot, slot, length, saved)
        self._slots[slot] = self._up_to(slot, length)
        self.add(slot, length, saved)

    def add(self, slot: int, length: int, saved: Saved, chance: float = LIKELY) -> None:
        if saved.nbytes > self.budget:
            return
        self._taken += 1
        newest = Checkpoint(length, saved, chance, self._taken)
        self._slots[slot] = [each for each in self.of(slot) if each.chance != PASSING]
        self._merge(slot, [newest])
        while len(self.of(slot)) > MOST_IN_A_SLOT:
            self._drop(self._least_worth([self.of(slot)], newest))
        while self.size_bytes > self.budget:
            self._drop(self._least_worth(self._slots.values(), newest))

    def hand_over(self, source: int, target: int) -> None:
        """For a `target` that starts with all the tokens of `source`."""
        self._merge(target, self.of(source))

    def _merge(self, slot: int, more: list[Checkpoint]) -> None:
        by_length = {each.length: each for each in more + self.of(slot)}
        self._slots[slot] = [by_length[length] for length in sorted(by_length)]

    def _up_to(self, slot: int, length: int) -> list[Checkpoint]:
        return [each for each in self.of(slot) if each.length <= length]

    def _distinct(self) -> set[Checkpoint]:
        return {each for held in self._slots.values() for each in held}

    def _least_worth(self, chains: Iterable[list[Checkpoint]], spared: Checkpoint) -> Checkpoint:
        """One is worth the tokens back to the last that is as likely, and fades while unused."""
        half_life = len(self._distinct())
        worth: dict[Checkpoint, float] = defaultdict(float)
        for chain in chains:
            for at, each in enumerate(chain):
                before = next((c.length for c in chain[:at][::-1] if c.chance >= each.chance), 0)
                fading = 0.5 ** ((self._taken - each.used_at) / half_life)
                worth[each] = max(worth[each], (each.length - before) * each.chance * fading)
        return min(worth.keys() - {spared}, key=lambda each: (worth[each], each.used_at))

    def _drop(self, checkpoint: Checkpoint) -> None:
        for slot, held in self._slots.items():
            self._slots[slot] = [each for each in held if each is not checkpoint]
