"""Owns the runtime's slots, and starts each sequence from the longest prefix already computed."""

from array import array
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, cast

from backends.engine.checkpoints import Checkpoints
from backends.engine.demand import Demand
from backends.engine.lineage import Lineage
from backends.engine.marks import LEAST_GAP, LIKELY, find_marks
from backends.engine.runtime import CacheFullError, Runtime, Shifts
from backends.engine.sequence import Sequence, common_prefix
from backends.errors import BackendError


class Match(NamedTuple):
    length: int
    slot: int
    # The longest prefix that any slot has, whether or not it can go on from there.
    shared: int = 0


class Parked(NamedTuple):
    tokens: "array[int]"
    scope: str
    owner: str = ""


class PrefixCache:
    def __init__(self, runtime: Runtime, controls: Collection[int] = ()) -> None:
        """`controls` are the tokens that a chat template puts between turns."""
        self._runtime = runtime
        self._controls = controls
        self.checkpoints = Checkpoints(runtime)
        self.free = list(reversed(range(runtime.slots)))
        # Finished sequences, by slot.
        self.parked: dict[int, Parked] = {}
        # Slots that are being restored, with the tokens that they have taken from others.
        self.restoring: dict[int, int] = {}
        # Parked slots that a request in progress will come back to. They leave last, in order.
        self._pinned: dict[int, None] = {}
        # For a parked slot, where its reply begins.
        self._replies: dict[int, int] = {}
        self.before_eviction: Callable[[int], None] = lambda slot: None
        self._lineage = Lineage()
        self._demand = Demand(half_life=max(1, runtime.capacity // 2))

    def longest(self, sequence: Sequence, running: Iterable[Sequence]) -> Match:
        held = [(slot, p.tokens, p.scope, len(p.tokens)) for slot, p in self.parked.items()]
        held += [
            (other.slot, other.tokens, other.scope, other.exact(other.computed))
            for other in running
        ]
        usable, whole = sequence.exact(sequence.next_row), sequence.before_tile
        # Of equals the newest wins, which may have just copied what the others lack.
        shares = [
            (whole(common_prefix(sequence.tokens, tokens, min(computed, usable))), order, slot)
            for order, (slot, tokens, scope, computed) in enumerate(held)
            if scope == sequence.scope
        ]
        best = Match(0, -1, max(shares)[0] if shares else 0)
        for shared, _, slot in sorted(shares, reverse=True):
            if shared <= best.length:
                break
            if (length := self.checkpoints.furthest(slot, shared)) > best.length:
                best = Match(length, slot, best.shared)
        return best

    def start(self, sequence: Sequence, match: Match, running: Iterable[Sequence] = ()) -> None:
        try:
            sequence.slot = self.take(match, running)
        except (CacheFullError, BackendError):
            # A checkpoint found no room, or was refused. Reading the prompt gives the same.
            sequence.slot = self.take(match := Match(0, -1), running)
        sequence.reused = match.length
        sequence.reach(match.length)
        if self.checkpoints.budget:
            reusable = min(len(sequence.tokens) - 1, sequence.reusable or len(sequence.prompt) - 1)
            marks = find_marks(sequence.tokens, reusable, self._controls)
            for mark in sorted(marks, key=marks.__getitem__):
                if position := sequence.before_tile(mark):
                    sequence.marks[position] = marks[mark]
            self.mark(sequence, sequence.before_tile(min(match.shared, reusable)))
            self.note_progress(sequence)

    def take(self, match: Match, running: Iterable[Sequence] = ()) -> int:
        """A slot that starts as the match does. An error leaves none taken."""
        if not self.free:
            self.evict(running, spared=match.slot)
        slot = self.free.pop()
        try:
            if match.length:
                self.checkpoints.fork(match.slot, slot, match.length)
        except (CacheFullError, BackendError) as error:
            self.release(slot)
            if isinstance(error, CacheFullError) and self.evict(running, spared=match.slot):
                return self.take(match, running)
            raise
        self._lineage.branch(match.slot, slot, match.length)
        self._demand.branch(match.slot, slot, match.length)
        if match.slot in self.parked:
            self._count_use(match)
        return slot

    def mark(self, sequence: Sequence, position: int) -> bool:
        """Have a checkpoint taken where a prompt parts from it, unless there is one close by."""
        known = [each.length for each in self.checkpoints.of(sequence.slot)]
        known += [0, *(mark for mark in sequence.marks if mark >= sequence.computed)]
        is_new = position - max(each for each in known if each <= position) >= LEAST_GAP
        if is_new := bool(is_new and self.checkpoints.budget):
            sequence.marks[position] = LIKELY
        return is_new

    def note_progress(self, sequence: Sequence) -> None:
        """Take the checkpoint that is due, if one is."""
        computed, marks = sequence.computed, sequence.marks
        if computed in marks and not sequence.dropped:
            self.checkpoints.take(sequence.slot, computed, marks[computed])
        sequence.marks = {mark: chance for mark, chance in marks.items() if mark > computed}

    def park(self, sequence: Sequence) -> Parked | None:
        """Keep a finished sequence for later requests."""
        return self.park_start(sequence, sequence.computed)

    def park_start(self, sequence: Sequence, length: int) -> Parked | None:
        """Keep at most its first `length` tokens."""
        length = sequence.exact(length)
        if length < sequence.computed or sequence.dropped:
            length = self.rewind(sequence.slot, length)
        return self._park(sequence, length)

    def keep(self, slot: int, sequence: Sequence, length: int) -> Parked:
        """Park a slot that holds the sequence's first tokens, in place of any that it covers."""
        checkpoints, tokens, scope = self.checkpoints, sequence.tokens[:length], sequence.scope
        for other, (held, its_scope, _) in list(self.parked.items()):
            shared = common_prefix(tokens, held, len(held)) if its_scope == scope else 0
            is_spare = checkpoints.budget and other not in self._pinned
            if shared == len(held) and (is_spare or self._runtime.can_resume(slot, shared)):
                checkpoints.hand_over(other, slot)
                self.release(other)
        self._demand.count(slot, len(tokens))
        parked = self.parked[slot] = Parked(tokens, scope, sequence.owner)
        return parked

    def rewind(self, slot: int, length: int) -> int:
        """Keep as many of its first `length` tokens as it can go on from, and say how many."""
        length = self.checkpoints.furthest(slot, length)
        try:
            self.checkpoints.truncate(slot, length)
        except CacheFullError:
            return 0
        return length

    def hold(self, sequence: Sequence) -> Parked:
        """Pin it beside those that it covers, until it is discarded or evicted."""
        held = self.parked[sequence.slot] = Parked(sequence.tokens, sequence.scope, sequence.owner)
        self.pin(held)
        return held

    def discard(self, held: Parked) -> None:
        if (slot := self._slot_of(held)) is not None:
            self.release(slot)

    def pin(self, held: Parked | None) -> bool:
        """Make it the last to be evicted. False if it has gone."""
        if (slot := self._slot_of(held)) is not None:
            self._pinned[slot] = self._pinned.pop(slot, None)
        return slot is not None

    def unpin(self, held: Parked | None) -> None:
        if (slot := self._slot_of(held)) is not None:
            self._pinned.pop(slot, None)

    def slide(self, sequence: Sequence, running: Iterable[Sequence]) -> None:
        """Make room in a full context, by dropping the oldest tokens after the anchor."""
        runtime, slot, anchor = self._runtime, sequence.slot, sequence.anchor
        count = max(1, (sequence.position - anchor) // 4)
        moves = isinstance(runtime, Shifts) and runtime.can_shift and not sequence.spans
        if moves and not self._lineage.is_shared(slot, anchor + count, self._lengths(running)):
            cast(Shifts, runtime).shift(slot, anchor, count)
            sequence.dropped += count
        else:
            # What stays is computed again, so more goes at a time.
            sequence.drop(max(1, (sequence.position - anchor) // 2))
            sequence.reach(anchor := self.rewind(slot, anchor))
        self._lineage.branch(slot, slot, anchor)

    def evict(self, running: Iterable[Sequence] = (), *, spared: int = -1) -> bool:
        """Drop the parked sequence that will be missed least. False if there is none."""
        if slots := [each for each in self.parked if each != spared and each not in self._pinned]:
            shared = self._lineage.shared(self._lengths(running))
            slots = [min(slots, key=lambda slot: self._demand.worth(slot, shared[slot]))]
        if slots := slots or [each for each in self._pinned if each != spared]:
            self.before_eviction(slots[0])
            self.release(slots[0])
        return bool(slots)

    def release(self, slot: int) -> None:
        self.parked.pop(slot, None)
        self._pinned.pop(slot, None)
        self._replies.pop(slot, None)
        self.checkpoints.truncate(slot, 0)
        self.free.append(slot)

    def occupancy(self, running: list[Sequence]) -> tuple[int, int]:
        """The tokens that running sequences hold, and those that only parked ones do."""
        in_use = self._lineage.distinct({each.slot: each.position for each in running})
        return in_use, self._lineage.distinct(self._lengths(running)) - in_use

    def _park(self, sequence: Sequence, length: int) -> Parked | None:
        if not length:
            self.release(sequence.slot)
            return None
        self._demand.pass_time(max(0, length - sequence.reused))
        self._replies[sequence.slot] = len(sequence.prompt)
        return self.keep(sequence.slot, sequence, length)

    def _count_use(self, match: Match) -> None:
        # A request that has the prompt but not its reply shows that the reply is not coming back.
        if 0 <= self._replies.get(match.slot, -1) - match.length <= 2 * LEAST_GAP:
            self._demand.branch(match.slot, match.slot, match.length)
        self._demand.count(match.slot, match.length)

    def _slot_of(self, held: Parked | None) -> int | None:
        return next((slot for slot, each in self.parked.items() if each is held), None)

    def _lengths(self, running: Iterable[Sequence]) -> dict[int, int]:
        parked = {slot: len(each.tokens) for slot, each in self.parked.items()}
        return parked | self.restoring | {each.slot: each.position for each in running}
