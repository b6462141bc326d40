"""Owns the runtime's slots, and starts each sequence from the longest prefix already computed."""

from array import array
from collections.abc import Iterable
from typing import NamedTuple

from backends.engine.runtime import Runtime
from backends.engine.sequence import Sequence, common_prefix


class Match(NamedTuple):
    length: int
    slot: int


class PrefixCache:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.free = list(reversed(range(runtime.slots)))
        # Finished sequences by slot, the least recently used first.
        self.parked: dict[int, array[int]] = {}

    def longest(self, sequence: Sequence, running: Iterable[Sequence]) -> Match:
        held = [(slot, tokens, len(tokens)) for slot, tokens in self.parked.items()]
        held += [(other.slot, other.tokens, other.computed) for other in running]
        matches = [
            Match(common_prefix(sequence.tokens, tokens, min(computed, sequence.next_row)), slot)
            for slot, tokens, computed in held
        ]
        for match in sorted(matches, reverse=True):
            if match.length and self._runtime.can_resume(match.slot, match.length):
                return match
        return Match(0, -1)

    def start(self, sequence: Sequence, match: Match) -> None:
        if match.slot in self.parked:
            self.parked[match.slot] = self.parked.pop(match.slot)
        if not self.free:
            self.evict()
        sequence.slot = self.free.pop()
        sequence.computed = sequence.reused = match.length
        if match.length:
            self._runtime.fork(match.slot, sequence.slot, match.length)

    def park(self, sequence: Sequence) -> None:
        """Keep a finished sequence for later requests, in place of any that it covers."""
        tokens, slot = sequence.tokens[: sequence.computed], sequence.slot
        if not tokens:
            self.release(slot)
            return
        for other, held in list(self.parked.items()):
            shared = common_prefix(tokens, held, len(held))
            if shared == len(held) and self._runtime.can_resume(slot, shared):
                self.release(other)
        self.parked[slot] = tokens

    def evict(self) -> bool:
        """Drop the least recently used parked sequence. False if there is none."""
        if not self.parked:
            return False
        self.release(next(iter(self.parked)))
        return True

    def release(self, slot: int) -> None:
        self.parked.pop(slot, None)
        self._runtime.truncate(slot, 0)
        self.free.append(slot)
