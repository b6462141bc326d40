"""Decides which tokens go into the next forward pass.

There are no phases. Every sequence has tokens and a count of computed ones, and each step
lets the counts catch up under one budget, running streams first.
"""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field

from backends.engine.pace import Pace
from backends.engine.prefix_cache import PrefixCache
from backends.engine.runtime import Adapts, Chunk, Runtime
from backends.engine.sequence import Sequence, common_prefix
from backends.engine.turns import AdapterTurns, Turns

# Fewer shared tokens than this cost less to compute again than to wait a step for.
WORTH_WAITING = 16


@dataclass
class Batch:
    tokens_left: int
    rows_left: int
    context: int
    only: Container[Sequence] | None = None
    # The only adapter that may be in it, or None for any.
    adapter: str | None = None
    # The last this many of `tokens_left` go only to a prompt that they finish.
    reserve: int = 0
    chunks: dict[Sequence, Chunk] = field(default_factory=dict)

    @property
    def full(self) -> bool:
        return self.tokens_left == 0 or self.rows_left == 0

    def add(self, sequence: Sequence) -> None:
        start, position = sequence.computed, sequence.position
        if sequence.pending > self.tokens_left:
            self.tokens_left, self.reserve = max(0, self.tokens_left - self.reserve), 0
        end = min(
            len(sequence.tokens),
            start + min(self.tokens_left, self.context - position),
            sequence.next_row + self.rows_left,
        )
        for stop in (sequence.pause_at, sequence.anchor if sequence.dropped else 0):
            if start < stop < end:
                end = stop
        is_wanted = self.only is None or sequence in self.only
        if end > start and is_wanted and self.adapter in (None, sequence.adapter):
            rows, tokens = max(0, end - sequence.next_row), sequence.tokens[start:end]
            self.chunks[sequence] = Chunk(sequence.slot, position, tokens, rows, sequence.adapter)
            self.tokens_left -= end - start
            self.rows_left -= rows


class Scheduler:
    def __init__(self, runtime: Runtime, context: int) -> None:
        self._runtime = runtime
        self._context = context
        takes_turns = isinstance(runtime, Adapts) and not runtime.mixes_adapters
        self._adapters = AdapterTurns() if takes_turns else None
        self.cache = PrefixCache(runtime)
        self.running: list[Sequence] = []
        self.waiting = Turns()
        self.pace = Pace()
        self.preemptions = 0
        # For a waiting sequence: who is computing its prefix, and how long that is.
        self._leaders: dict[Sequence, tuple[Sequence, int]] = {}
        # Set by a preemption. Admitting more before something ends would only repeat it.
        self._crowded = False

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)

    def schedule(self, only: Container[Sequence] | None = None) -> Batch:
        batch = Batch(self._runtime.batch_tokens, self._runtime.batch_rows, self._context, only)
        if streams := sum(sequence.is_writing for sequence in self.running):
            # Short prompts cost less in one step of twice the length than cut over two.
            paced = self.pace.tokens_beside_streams
            batch.tokens_left = min(batch.tokens_left, streams + 2 * paced)
            batch.reserve = max(0, batch.tokens_left - streams - paced)
        if self._adapters and self.running:
            batch.adapter = self._adapters.current(self.running)
        for sequence in sorted(self.running, key=lambda s: (s.pending > 1, not s.is_writing)):
            if sequence.position == self._context and sequence.pending:
                self.cache.slide(sequence, self.running)
            batch.add(sequence)
        if self._has_room(batch):
            self._admit_into(batch)
        return batch

    def make_room(self) -> bool:
        """Free some cache. False if all that is left belongs to the one running sequence."""
        if self.cache.evict():
            return True
        if len(self.running) < 2:
            return False
        places = Counter(sequence.owner for sequence in self.running)
        newest = max(reversed(self.running), key=lambda each: places[each.owner])
        self.running.remove(newest)
        self.cache.release(newest.slot)
        newest.slot, newest.computed = -1, 0
        self.waiting.add(newest, first=True)
        self.preemptions += 1
        self._crowded = True
        return True

    def remove(self, sequence: Sequence, *, keep_cache: bool = True) -> None:
        if sequence.slot < 0:
            self.waiting.remove(sequence)
            self._leaders.pop(sequence, None)
            return
        if keep_cache:
            self.cache.park(sequence)
        else:
            self.cache.release(sequence.slot)
        self.leave(sequence)

    def leave(self, sequence: Sequence) -> None:
        """For a running sequence whose slot the cache has taken back."""
        self.running.remove(sequence)
        sequence.slot = -1
        self._crowded = False

    def _has_room(self, batch: Batch) -> bool:
        return not (self._crowded or batch.full or len(self.running) >= self._runtime.max_running)

    def _admit_into(self, batch: Batch) -> None:
        for sequence in self.waiting.in_order(self.running):
            if self._admit(sequence):
                if self._adapters and batch.adapter is None:
                    batch.adapter = sequence.adapter
                batch.add(sequence)
                if not self._has_room(batch):
                    break

    def _admit(self, sequence: Sequence) -> bool:
        if following := self._leaders.get(sequence):
            leader, shared = following
            if leader.slot >= 0 and leader.computed < shared:
                return False
            del self._leaders[sequence]
        match = self.cache.longest(sequence, self.running)
        if following := self._find_leader(sequence, match.length):
            self._leaders[sequence] = following
            return False
        self.waiting.remove(sequence, served=True)
        self.cache.start(sequence, match)
        self.running.append(sequence)
        return True

    def _find_leader(self, sequence: Sequence, cached: int) -> tuple[Sequence, int] | None:
        """A running sequence that is about to compute more of this one's prefix."""
        for other in self.running:
            if other.pending > 1 and other.scope == sequence.scope:
                shared = common_prefix(sequence.tokens, other.tokens, sequence.next_row)
                shared = sequence.exact(other.exact(shared))
                least_gain = 1 if other.prompt is sequence.prompt else WORTH_WAITING
                if shared - max(cached, other.computed) >= least_gain:
                    return other, shared
        return None
