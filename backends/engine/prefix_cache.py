"""Owns the runtime's slots, and starts each sequence from the longest prefix already computed."""

from array import array
from collections.abc import Iterable
from itertools import count, pairwise
from typing import NamedTuple

from backends.engine.runtime import Runtime
from backends.engine.sequence import Sequence, common_prefix


class Match(NamedTuple):
    length: int
    slot: int


class Parked(NamedTuple):
    tokens: "array[int]"
    scope: str


class PrefixCache:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.free = list(reversed(range(runtime.slots)))
        # Finished sequences by slot, the least recently used first.
        self.parked: dict[int, Parked] = {}
        # For each slot, the runs of tokens that it holds: where each starts, and a number that
        # it has in every slot that shares it.
        self._runs: dict[int, list[tuple[int, int]]] = {}
        self._run_numbers = count()

    def longest(self, sequence: Sequence, running: Iterable[Sequence]) -> Match:
        held = [(slot, *each, len(each.tokens)) for slot, each in self.parked.items()]
        held += [(other.slot, other.tokens, other.scope, other.computed) for other in running]
        matches = [
            Match(common_prefix(sequence.tokens, tokens, min(computed, sequence.next_row)), slot)
            for slot, tokens, scope, computed in held
            if scope == sequence.scope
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
        shared = [run for run in self._runs.get(match.slot, []) if run[0] < match.length]
        self._runs[sequence.slot] = [*shared, (match.length, next(self._run_numbers))]
        if match.length:
            self._runtime.fork(match.slot, sequence.slot, match.length)

    def park(self, sequence: Sequence) -> None:
        """Keep a finished sequence for later requests, in place of any that it covers."""
        tokens, slot = sequence.tokens[: sequence.computed], sequence.slot
        if not tokens:
            self.release(slot)
            return
        for other, (held, scope) in list(self.parked.items()):
            shared = common_prefix(tokens, held, len(held)) if scope == sequence.scope else 0
            if shared == len(held) and self._runtime.can_resume(slot, shared):
                self.release(other)
        self.parked[slot] = Parked(tokens, sequence.scope)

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

    def occupancy(self, running: Iterable[Sequence]) -> tuple[int, int]:
        """The tokens that running sequences hold, and those that only parked ones do."""
        lengths = {sequence.slot: sequence.computed for sequence in running}
        parked = {slot: len(each.tokens) for slot, each in self.parked.items()}
        in_use = self._distinct_tokens(lengths)
        return in_use, self._distinct_tokens(lengths | parked) - in_use

    def _distinct_tokens(self, lengths: dict[int, int]) -> int:
        sizes: dict[int, int] = {}
        for slot, length in lengths.items():
            for (start, number), (end, _) in pairwise([*self._runs[slot], (length, 0)]):
                sizes[number] = max(sizes.get(number, 0), min(end, length) - start)
        return sum(sizes.values())
