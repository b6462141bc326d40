"""Owns the runtime's slots, and starts each sequence from the longest prefix already computed."""

from array import array
from collections.abc import Iterable
from typing import NamedTuple, cast

from backends.engine.lineage import Lineage
from backends.engine.runtime import Runtime, Shifts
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
        self._lineage = Lineage()

    def longest(self, sequence: Sequence, running: Iterable[Sequence]) -> Match:
        held = [(slot, *each, len(each.tokens)) for slot, each in self.parked.items()]
        held += [
            (other.slot, other.tokens, other.scope, other.exact(other.computed))
            for other in running
        ]
        usable = sequence.exact(sequence.next_row)
        matches = [
            Match(common_prefix(sequence.tokens, tokens, min(computed, usable)), slot)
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
        sequence.reused = match.length
        sequence.reach(match.length)
        self._lineage.branch(match.slot, sequence.slot, match.length)
        if match.length:
            self._runtime.fork(match.slot, sequence.slot, match.length)

    def park(self, sequence: Sequence) -> None:
        """Keep a finished sequence for later requests, in place of any that it covers."""
        tokens, slot = sequence.tokens[: sequence.exact(sequence.computed)], sequence.slot
        if not tokens or (sequence.dropped and not self._runtime.can_resume(slot, len(tokens))):
            self.release(slot)
            return
        if sequence.dropped:
            self._runtime.truncate(slot, len(tokens))
        for other, (held, scope) in list(self.parked.items()):
            shared = common_prefix(tokens, held, len(held)) if scope == sequence.scope else 0
            if shared == len(held) and self._runtime.can_resume(slot, shared):
                self.release(other)
        self.parked[slot] = Parked(tokens, sequence.scope)

    def park_start(self, sequence: Sequence, length: int) -> Parked | None:
        """Keep only its first `length` tokens, if the runtime can go back that far."""
        slot = sequence.slot
        if not length or not self._runtime.can_resume(slot, length):
            self.release(slot)
            return None
        if length < sequence.computed:
            self._runtime.truncate(slot, length)
        sequence.computed = length
        self.park(sequence)
        return self.parked[slot]

    def hold(self, sequence: Sequence) -> Parked:
        """Keep it beside those that it covers, until it is discarded or evicted."""
        held = self.parked[sequence.slot] = Parked(sequence.tokens, sequence.scope)
        return held

    def discard(self, held: Parked) -> None:
        if (slot := self._slot_of(held)) is not None:
            self.release(slot)

    def refresh(self, held: Parked | None) -> bool:
        """Make it the last to be evicted. False if it has gone."""
        if (slot := self._slot_of(held)) is not None:
            self.parked[slot] = self.parked.pop(slot)
        return slot is not None

    def slide(self, sequence: Sequence, running: Iterable[Sequence]) -> None:
        """Make room in a full context, by dropping the oldest tokens after the anchor."""
        runtime, slot, anchor = self._runtime, sequence.slot, sequence.anchor
        count = max(1, (sequence.position - anchor) // 4)
        moves = isinstance(runtime, Shifts) and runtime.can_shift
        if moves and not self._lineage.is_shared(slot, anchor + count, self._lengths(running)):
            cast(Shifts, runtime).shift(slot, anchor, count)
            sequence.dropped += count
        else:
            # What stays is computed again, so more goes at a time.
            sequence.dropped += max(1, (sequence.position - anchor) // 2)
            anchor = anchor if anchor and runtime.can_resume(slot, anchor) else 0
            runtime.truncate(slot, anchor)
            sequence.reach(anchor)
        self._lineage.branch(slot, slot, anchor)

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

    def occupancy(self, running: list[Sequence]) -> tuple[int, int]:
        """The tokens that running sequences hold, and those that only parked ones do."""
        in_use = self._lineage.distinct({each.slot: each.position for each in running})
        return in_use, self._lineage.distinct(self._lengths(running)) - in_use

    def _slot_of(self, held: Parked | None) -> int | None:
        return next((slot for slot, each in self.parked.items() if each is held), None)

    def _lengths(self, running: Iterable[Sequence]) -> dict[int, int]:
        parked = {slot: len(each.tokens) for slot, each in self.parked.items()}
        return parked | {each.slot: each.position for each in running}
