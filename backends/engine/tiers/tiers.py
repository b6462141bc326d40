"""What the engine and the worker call: when to save, when to restore, and for how long."""

import time
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from backends.engine.prefix_cache import Match, Parked
from backends.engine.scheduler import Scheduler
from backends.engine.sequence import Sequence, common_prefix
from backends.engine.tiers.identity import Roots
from backends.engine.tiers.index import Entry
from backends.engine.tiers.limits import TierLimits
from backends.engine.tiers.restoring import Restorer
from backends.engine.tiers.saving import Saver
from backends.engine.tiers.store import Store

# While the model is busy, saving gets this share of the time. What it does not use is put by, up
# to the longest pause, for a prompt that is evicted before it has been saved.
_SAVING_SHARE, _LONGEST_PAUSE_SECONDS = 0.05, 0.25
# With nothing to step, how long a restore may keep new commands waiting.
_POLL_SECONDS = 0.02
# What has been restored may be evicted again before its sequence gets a place.
_MOST_TURNS = 2


class Tiers:
    def __init__(
        self, runtime: Any, scheduler: Scheduler, store: Store, roots: Roots, limits: TierLimits
    ) -> None:
        self.store, self.roots = store, roots
        self._parked_cells_cost = getattr(runtime, "attends_to_all_cells", False)
        self._scheduler, self._cache, self._limits = scheduler, scheduler.cache, limits
        self._saver = Saver(runtime, scheduler.cache, store, roots, limits)
        self._restorer = Restorer(runtime, scheduler, store)
        self._allowance, self._allowed_at = _LONGEST_PAUSE_SECONDS, time.perf_counter()
        # One prompt is restored at a time. These wait for their turn.
        self._queued: WeakSet[Sequence] = WeakSet()
        # How many turns these have had, and what the live cache gave them before.
        self._served: WeakKeyDictionary[Sequence, tuple[int, int]] = WeakKeyDictionary()

    def is_restoring(self, sequence: Sequence, match: Match) -> bool:
        """Asked before a sequence starts from `match`. True if it should wait and ask again."""
        current = self._restorer.sequence
        if sequence is current or (current and sequence in self._queued):
            return True
        if self._parked_cells_cost and self._clear_the_way(sequence):
            # The match may have gone with them.
            return True
        turns, before = self._served.get(sequence, (0, match.length))
        if match.length <= before:
            sequence.tier = "live"
            if turns < _MOST_TURNS and (found := self._worth_restoring(sequence, match)):
                if current:
                    self._queued.add(sequence)
                else:
                    self._served[sequence] = turns + 1, match.length
                    self._restorer.begin(sequence, match, *found)
                return True
        self._served.pop(sequence, None)
        return False

    def before_step(self) -> None:
        """Takes about as long as the last step did, at most."""
        last_step_seconds = self._scheduler.pace.last_step_seconds
        self._look_around()
        if self._restorer.sequence:
            is_alone = not self._scheduler.running
            seconds = _POLL_SECONDS if is_alone else last_step_seconds
            self._restorer.advance(seconds, may_wait=is_alone)
        elif self._saver.unsaved:
            self._save(next(iter(self._saver.unsaved)), last_step_seconds)

    def before_eviction(self, slot: int) -> None:
        self._saver.notice_parked(slot)
        self._save(slot, _LONGEST_PAUSE_SECONDS, is_leaving=True)

    def abandon_restore(self) -> bool:
        """For a cache that is full. False if that frees nothing."""
        return self._restorer.abandon()

    def while_idle(self) -> float | None:
        """Does a little work. Says how soon to call again, or None if all is done."""
        self._look_around()
        if self._restorer.sequence:
            self._restorer.advance(_POLL_SECONDS, may_wait=True)
        elif self._saver.unsaved and not self.store.is_backed_up:
            self._saver.save_piece(next(iter(self._saver.unsaved)))
        else:
            return _POLL_SECONDS if self.store.is_writing else None
        return 0

    def close(self) -> None:
        """Returns when all that is worth keeping is on the disk."""
        self._restorer.abandon()
        if self.store.disk:
            while (seconds := self.while_idle()) is not None:
                time.sleep(seconds)
            self.store.disk.close()

    def _worth_restoring(self, sequence: Sequence, match: Match) -> tuple[list[Entry], int] | None:
        usable, least = sequence.exact(sequence.next_row), self._limits.least_gain
        if len(sequence.tokens) < self._limits.min_tokens or usable - match.length < least:
            return None
        entries, length = self._longest(sequence, usable)
        if (whole := sequence.before_tile(length)) < length:
            entries, length = self._longest(sequence, whole)
        entries = [each for each in entries if each.piece.end > match.length]
        gain = length - match.length
        return (entries, length) if gain >= least and self._restorer.pays(entries, gain) else None

    def _longest(self, holder: Parked | Sequence, length: int) -> tuple[list[Entry], int]:
        root, tokens = self.roots.of(holder), holder.tokens[:length].tobytes()
        needed = self._cache.checkpoints.needed
        return self.store.index.longest(root, tokens, needs_checkpoint=needed)

    def _clear_the_way(self, sequence: Sequence) -> bool:
        """Takes long prompts that are saved out of the live cache, unless they are wanted.

        It must be done first: attention passes over all cells up to the last one in use.
        """
        least, cleared = self._limits.min_tokens, False
        for slot, parked in list(self._cache.parked.items()):
            length = len(parked.tokens)
            users = [each for each in (sequence, *self._served) if each.scope == parked.scope]
            shares = (common_prefix(parked.tokens, each.tokens, length) for each in users)
            if length - max(shares, default=0) >= least:
                self.before_eviction(slot)
                if length - self._longest(parked, length)[1] < self._limits.least_gain:
                    self._cache.release(slot)
                    cleared = True
        return cleared

    def _look_around(self) -> None:
        if self.store.disk:
            self.store.disk.scan_if_due()
        self.store.collect()
        self._saver.notice(self._scheduler.running)

    def _save(self, slot: int, most_seconds: float, *, is_leaving: bool = False) -> None:
        began = now = time.perf_counter()
        earned = (began - self._allowed_at) * _SAVING_SHARE
        allowance = min(_LONGEST_PAUSE_SECONDS, self._allowance + earned)
        while slot in self._saver.unsaved and now - began < min(allowance, most_seconds):
            # A piece that is copied now reaches only the memory, so one that can wait does.
            if self.store.is_backed_up and not is_leaving:
                break
            self._saver.save_piece(slot)
            now = time.perf_counter()
        self._allowance, self._allowed_at = allowance - (now - began), now
