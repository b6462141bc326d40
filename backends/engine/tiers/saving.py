"""Copies what is new in the live cache to the store, a piece at a time, between steps."""

import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from backends.engine.marks import LIKELY
from backends.engine.prefix_cache import Parked, PrefixCache
from backends.engine.runtime import Saved
from backends.engine.sequence import Sequence
from backends.engine.tiers.identity import Roots
from backends.engine.tiers.limits import TierLimits
from backends.engine.tiers.pieces import BLOCK, Piece, Worth, chain
from backends.engine.tiers.store import Store
from backends.errors import BackendError

log = logging.getLogger(__name__)

# A running sequence is saved each time that it has grown by this much.
_STRIDE = 2 * BLOCK

Copy = Callable[[], Saved]


@dataclass
class _Job:
    holder: Parked | Sequence
    length: int
    missing: deque[tuple[Piece, Copy]] = field(default_factory=deque)
    # What this request was the first to have.
    new: set[Piece] = field(default_factory=set)
    # One time for all its pieces, or the first would seem the oldest and be the first to go.
    used_at: float = field(default_factory=time.time)

    def continues(self, before: "_Job") -> bool:
        """Whether it is the same request, since a slot can change hands unseen."""
        if isinstance(before.holder, Parked) or before.length > self.length:
            return False
        if isinstance(self.holder, Sequence):
            return self.holder is before.holder
        return self.holder.tokens[: before.length] == before.holder.tokens[: before.length]


class Saver:
    def __init__(
        self, runtime: Any, cache: PrefixCache, store: Store, roots: Roots, limits: TierLimits
    ) -> None:
        """The runtime `Saves`, and `Resumes` too if the cache has checkpoints."""
        self._runtime, self._cache, self._store = runtime, cache, store
        self._roots, self._limits = roots, limits
        # By slot: the last that was seen in it, and those with pieces left to copy.
        self._seen: dict[int, _Job] = {}
        self.unsaved: dict[int, _Job] = {}

    def notice(self, running: list[Sequence]) -> None:
        for slot in self._cache.parked:
            self.notice_parked(slot)
        for sequence in running:
            length, seen = sequence.computed - sequence.computed % _STRIDE, self._seen
            if length >= self._limits.min_tokens and not sequence.dropped:
                job = seen.get(sequence.slot)
                if not (job and job.holder is sequence and job.length == length):
                    self._plan(sequence.slot, _Job(sequence, length))

    def notice_parked(self, slot: int) -> None:
        parked, job = self._cache.parked[slot], self._seen.get(slot)
        if len(parked.tokens) >= self._limits.min_tokens and not (job and job.holder is parked):
            self._plan(slot, _Job(parked, len(parked.tokens)))

    def save_piece(self, slot: int) -> None:
        job = self.unsaved[slot]
        piece, copy = job.missing.popleft()
        try:
            if not self._is_in_place(slot, job):
                job.missing.clear()
            elif not self._store.index.covering(piece):
                worth = Worth(self._roots.work(job.length), job.used_at)
                self._store.add(job.holder.owner, piece, copy(), worth)
        except (BackendError, MemoryError) as error:
            log.warning("cannot copy a prompt out of the live cache: %r", error)
            job.missing.clear()
        if not job.missing:
            del self.unsaved[slot]

    def _plan(self, slot: int, job: _Job) -> None:
        before, self._seen[slot] = self._seen.get(slot), job
        self.unsaved.pop(slot, None)
        # A request counts as one use, however often it is seen as it grows.
        counted = 0
        if before and job.continues(before):
            counted, job.new, job.used_at = before.length, before.new, before.used_at
        known = []
        for piece, copy in self._pieces(slot, job):
            if entry := self._store.index.covering(piece):
                known.append(entry)
            else:
                job.missing.append((piece, copy))
                job.new.add(piece)
        self._store.use(known, self._roots.work(job.length - counted), job.used_at)
        self._store.write_again(job.holder.owner, known, job.new)
        if job.missing:
            self.unsaved[slot] = job

    def _pieces(self, slot: int, job: _Job) -> list[tuple[Piece, Copy]]:
        """In an order in which any first few are of use."""
        needed = self._cache.checkpoints.needed
        checkpoints = self._checkpoints(slot, job) if needed else {}
        length = max(checkpoints, default=0) if needed else job.length
        cells = chain(self._roots.of(job.holder), job.holder.tokens[:length].tobytes())
        pieces: list[tuple[Piece, Copy]] = []
        for piece in cells:
            pieces.append((piece, partial(self._runtime.save_tokens, slot, piece.start, piece.end)))
            within = (at for at in checkpoints if piece.start < at <= piece.end)
            pieces += [(piece.checkpoint_at(at), checkpoints[at]) for at in within]
        return pieces

    def _checkpoints(self, slot: int, job: _Job) -> dict[int, Copy]:
        """They are large, so of those that are not likely to be used only the last is saved."""
        held = [each for each in self._cache.checkpoints.of(slot) if each.length <= job.length]
        copies: dict[int, Copy] = {e.length: e.saved.view for e in held if e.chance >= LIKELY}
        if isinstance(job.holder, Parked):
            copies |= {e.length: e.saved.view for e in [e for e in held if e.chance < LIKELY][-1:]}
            copies.setdefault(job.length, partial(self._runtime.checkpoint, slot))
        chosen, least = {}, self._limits.min_tokens
        for length, copy in sorted(copies.items()):
            if length >= least:
                chosen[length], least = copy, length + self._limits.least_gain
        return chosen

    def _is_in_place(self, slot: int, job: _Job) -> bool:
        holder = job.holder
        if isinstance(holder, Parked):
            return self._cache.parked.get(slot) is holder
        return holder.slot == slot and holder.computed >= job.length and not holder.dropped
