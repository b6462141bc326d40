"""Decides which tokens go into the next forward pass.

There are no phases. Every sequence has tokens and a count of computed ones, and each step
lets the counts catch up under one budget, running streams first.
"""

from collections import Counter
from collections.abc import Collection, Container
from typing import TYPE_CHECKING

from backends.engine.batch import Batch
from backends.engine.pace import Pace
from backends.engine.prefix_cache import PrefixCache
from backends.engine.runtime import Adapts, Runtime
from backends.engine.sequence import Sequence, common_prefix
from backends.engine.turns import AdapterTurns, Turns

if TYPE_CHECKING:
    from backends.engine.tiers.tiers import Tiers

# Fewer shared tokens than this cost less to compute again than to wait a step for.
WORTH_WAITING = 16
# Beside live requests, background work gets one token of a step for each this many places.
PLACES_PER_BACKGROUND_TOKEN = 16


class Scheduler:
    def __init__(self, runtime: Runtime, context: int, controls: Collection[int] = ()) -> None:
        self._runtime = runtime
        self._context = context
        takes_turns = isinstance(runtime, Adapts) and not runtime.mixes_adapters
        self._adapters = AdapterTurns() if takes_turns else None
        self.cache = PrefixCache(runtime, controls)
        self.tiers: Tiers | None = None
        self.running: list[Sequence] = []
        self.waiting = Turns()
        self.background = Turns()
        self.pace = Pace()
        self.preemptions = 0
        # For a waiting sequence: who is computing its prefix, and how long that is.
        self._leaders: dict[Sequence, tuple[Sequence, int]] = {}
        # Set by a preemption. Admitting more before something ends would only repeat it.
        self._crowded: set[Turns] = set()

    def add(self, sequence: Sequence) -> None:
        self._queue_of(sequence).add(sequence)

    def schedule(self, only: Container[Sequence] | None = None) -> Batch:
        batch = Batch(self._runtime.batch_tokens, self._runtime.batch_rows, self._context, only)
        self._free_a_place_that_is_owed()
        self._fill(batch, self.waiting)
        if self.background or any(each.background for each in self.running):
            share = max(1, self._runtime.max_running // PLACES_PER_BACKGROUND_TOKEN)
            # What is kept from the background is still there for drafts.
            kept = max(0, batch.tokens_left - share) if batch.chunks else 0
            batch.tokens_left, batch.reserve = batch.tokens_left - kept, 0
            self._fill(batch, self.background)
            batch.tokens_left = min(batch.tokens_left + kept, batch.room)
        return batch

    def _free_a_place_that_is_owed(self) -> None:
        """Or an owner who has taken every place would keep others waiting for a whole reply."""
        if len(self.running) < self._runtime.max_running or any(s.background for s in self.running):
            return
        if self.waiting.is_owed_a_place(self.running):
            self.cache.park(leaver := self._first_to_leave())
            self._put_back(leaver)

    def _first_to_leave(self) -> Sequence:
        """The newest in the background, or else the newest of the owner who runs the most."""
        places = Counter(sequence.owner for sequence in self.running)
        return max(reversed(self.running), key=lambda s: (s.background, places[s.owner]))

    def _fill(self, batch: Batch, queue: Turns) -> None:
        """With the running and waiting sequences of one priority."""
        running = [s for s in self.running if self._queue_of(s) is queue and not s.waits_for_image]
        if streams := queue is self.waiting and sum(each.is_writing for each in running):
            # Short prompts cost less in one step of twice the length than cut over two.
            paced = self.pace.tokens_beside_streams
            batch.tokens_left = min(batch.tokens_left, streams + 2 * paced)
            batch.reserve = max(0, batch.tokens_left - streams - paced)
        elif queue is self.background:
            # A live request that arrives has to wait for the step to end.
            batch.tokens_left = min(
                batch.tokens_left, len(running) + self.pace.tokens_beside_streams
            )
        if self._adapters and running and batch.adapter is None:
            batch.adapter = self._adapters.current(running)
        for sequence in sorted(running, key=lambda s: (s.pending > 1, not s.is_writing)):
            if sequence.position == self._context and sequence.pending:
                self.cache.slide(sequence, self.running)
            batch.add(sequence)
        if queue and self._has_room(batch, queue):
            self._admit_into(batch, queue)

    def make_room(self) -> bool:
        """Free some cache. False if all that is left belongs to the one running sequence."""
        if self.cache.evict(self.running) or (self.tiers and self.tiers.abandon_restore()):
            return True
        if len(self.running) < 2:
            return False
        newest = self._first_to_leave()
        self.cache.release(newest.slot)
        self._put_back(newest)
        self._crowded |= {self._queue_of(newest), self.background}
        return True

    def remove(self, sequence: Sequence, *, keep_cache: bool = True) -> None:
        if sequence.slot < 0:
            self._queue_of(sequence).remove(sequence)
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
        self._crowded.clear()

    def _queue_of(self, sequence: Sequence) -> Turns:
        return self.background if sequence.background else self.waiting

    def _put_back(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        sequence.slot, sequence.computed = -1, 0
        self._queue_of(sequence).add(sequence, first=True)
        self.preemptions += 1

    def _has_room(self, batch: Batch, queue: Turns) -> bool:
        """A live request takes the place of one in the background."""
        taken = sum(queue is self.background or not each.background for each in self.running)
        if batch.full or taken >= self._runtime.max_running:
            return False
        is_open = queue not in self._crowded
        return is_open or (queue is self.waiting and queue.is_owed_a_place(self.running))

    def _admit_into(self, batch: Batch, queue: Turns) -> None:
        for sequence in queue.in_order(self.running):
            if queue is self.waiting and self._is_place_kept_from(sequence):
                break
            if self._admit(sequence, batch):
                if self._adapters and batch.adapter is None:
                    batch.adapter = sequence.adapter
                batch.add(sequence)
                if not self._has_room(batch, queue):
                    break

    def _is_place_kept_from(self, sequence: Sequence) -> bool:
        """For an owner who runs fewer, and waits for a prefix to be computed or restored.

        Or it would be taken away again at once, and in a full cache that would never end.
        """
        live = [each for each in self.running if not each.background]
        is_scarce = self.waiting in self._crowded or len(live) + 1 == self._runtime.max_running
        return is_scarce and self.waiting.has_one_with_fewer(sequence.owner, live)

    def _admit(self, sequence: Sequence, batch: Batch) -> bool:
        if following := self._leaders.get(sequence):
            leader, shared = following
            if leader.slot >= 0 and leader.computed < shared:
                return False
            del self._leaders[sequence]
        match = self.cache.longest(sequence, self.running)
        if following := self._find_leader(sequence, match.length):
            self._leaders[sequence] = following
            if self.cache.mark(*following):
                batch.redo(following[0])
            return False
        if self.tiers and self.tiers.is_restoring(sequence, match):
            return False
        self._queue_of(sequence).remove(sequence, served=True)
        self.cache.start(sequence, match, self.running)
        if len(self.running) == self._runtime.max_running:
            leaver = next(each for each in reversed(self.running) if each.background)
            self.cache.park(leaver)
            self._put_back(leaver)
        self.running.append(sequence)
        return True

    def _find_leader(self, sequence: Sequence, cached: int) -> tuple[Sequence, int] | None:
        """A running sequence that is about to compute more of this one's prefix."""
        for other in self.running:
            is_slower = other.background and not sequence.background
            if other.pending > 1 and other.scope == sequence.scope and not is_slower:
                shared = common_prefix(sequence.tokens, other.tokens, sequence.next_row)
                shared = sequence.exact(other.exact(shared))
                least_gain = 1 if other.prompt is sequence.prompt else WORTH_WAITING
                if shared - max(cached, other.computed) >= least_gain:
                    return other, shared
        return None
