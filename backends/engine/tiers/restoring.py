"""Brings one prompt's pieces back into a slot, a few between steps, while threads read ahead."""

import logging
import math
import time
from collections import deque
from concurrent.futures import Future, wait
from typing import Any

from backends.engine.prefix_cache import Match
from backends.engine.runtime import CacheFullError, Saved
from backends.engine.scheduler import Scheduler
from backends.engine.sequence import Sequence
from backends.engine.tiers.index import Entry
from backends.engine.tiers.store import Store
from backends.errors import BackendError

log = logging.getLogger(__name__)

_READ_AHEAD_BYTES = 128 * 2**20
# The time of a smaller transfer says little about a large one.
_TELLING_BYTES = 2**20
# A disk that gives no piece for this long has hung, and the rest of the prompt is computed.
_PATIENCE_SECONDS = 10.0


class Speed:
    """What moving a byte has lately cost. Until that is known it is taken to be free."""

    def __init__(self) -> None:
        self.seconds_per_byte = 0.0

    def learn(self, size: int, seconds: float) -> None:
        if size >= _TELLING_BYTES:
            self.seconds_per_byte += (seconds / size - self.seconds_per_byte) / 8

    def doubt(self) -> None:
        """When it has ruled a restore out. Or one slow spell would rule out all that follow."""
        self.seconds_per_byte *= 0.9


class Restorer:
    def __init__(self, runtime: Any, scheduler: Scheduler, store: Store) -> None:
        self._runtime, self._store = runtime, store
        self._scheduler, self._cache = scheduler, scheduler.cache
        self._copying, self._reading = Speed(), Speed()
        # Whose prompt is being restored.
        self.sequence: Sequence | None = None
        self._slot = self._reached = self._length = 0
        self._moved_at = 0.0
        self._unasked: deque[Entry] = deque()
        self._asked: deque[tuple[Entry, Future[tuple[Saved, float]] | Saved | None]] = deque()

    def pays(self, entries: list[Entry], tokens: int) -> bool:
        """Whether it is quicker than computing those tokens, or that is not known yet."""
        computing = tokens * self._scheduler.pace.seconds_per_token or math.inf
        seconds = sum(each.size for each in entries) * self._copying.seconds_per_byte
        on_disk = sum(each.size for each in entries if each.data is None)
        if seconds + on_disk * self._reading.seconds_per_byte < computing:
            return True
        self._copying.doubt()
        self._reading.doubt()
        return False

    def begin(self, sequence: Sequence, match: Match, entries: list[Entry], length: int) -> None:
        """The live cache supplies `match`, and `entries` the rest of the first `length` tokens."""
        try:
            self._slot = self._cache.take(match, self._scheduler.running)
        except (CacheFullError, BackendError):
            return
        self.sequence, self._reached, self._length = sequence, match.length, length
        self._cache.restoring[self._slot] = match.length
        sequence.tier = "disk" if any(each.data is None for each in entries) else "memory"
        self._unasked = deque(entries)
        self._read_ahead()

    def advance(self, seconds: float, *, may_wait: bool) -> None:
        """Puts in one piece if it has been read, and more for as long as `seconds` allow."""
        deadline = time.perf_counter() + seconds
        while self.sequence:
            entry, source = self._asked[0]
            patience = max(0, deadline - time.perf_counter()) if may_wait else 0
            if isinstance(source, Future) and not wait([source], patience).done:
                if time.monotonic() - self._moved_at > _PATIENCE_SECONDS:
                    log.warning("a cached prompt will be read again: the disk does not answer")
                    self._end()
                return
            try:
                self._put(entry, self._take(entry, source))
            except CacheFullError:
                # A checkpoint that finds no room takes the slot's tokens with it.
                if entry.piece.is_checkpoint or not self._cache.evict(self._scheduler.running):
                    self._end()
            except (OSError, BackendError, MemoryError) as error:
                if not isinstance(error, FileNotFoundError):
                    log.warning("a cached prompt will be read again: %s", error)
                self._store.discard(entry)
                self._end()
            if time.perf_counter() >= deadline:
                return

    def abandon(self) -> bool:
        """Frees its slot. False if nothing is being restored."""
        if self.sequence is None:
            return False
        self._cache.release(self._slot)
        self._clear()
        return True

    def _take(self, entry: Entry, source: "Future[tuple[Saved, float]] | Saved | None") -> Saved:
        if source is None:
            raise FileNotFoundError
        if not isinstance(source, Future):
            return source
        data, seconds = source.result()
        self._reading.learn(len(data), seconds)
        self._store.keep(entry, data)
        self._asked[0] = entry, data
        return data

    def _put(self, entry: Entry, data: Saved) -> None:
        began = time.perf_counter()
        if entry.piece.is_checkpoint:
            self._cache.checkpoints.adopt(self._slot, self._length, data)
        else:
            end = min(entry.piece.end, self._length)
            self._runtime.restore_tokens(self._slot, self._reached, end, data)
            self._reached = end
        self._copying.learn(len(data), time.perf_counter() - began)
        self._asked.popleft()
        self._read_ahead()
        if not self._asked:
            self._end()

    def _read_ahead(self) -> None:
        disk, self._moved_at = self._store.disk, time.monotonic()
        while self._unasked and sum(each.size for each, _ in self._asked) < _READ_AHEAD_BYTES:
            entry = self._unasked.popleft()
            if entry.data is None and disk and entry.path:
                self._asked.append((entry, disk.read(entry.path)))
            else:
                self._asked.append((entry, entry.data))

    def _end(self) -> None:
        """What has come so far is parked, unless it is of no use without its checkpoint."""
        sequence = self.sequence
        length = sequence.before_tile(self._reached) if sequence else 0
        if not (sequence and length) or (self._asked and self._cache.checkpoints.needed):
            self.abandon()
            return
        if length < self._reached:
            self._runtime.truncate(self._slot, length)
        self._cache.keep(self._slot, sequence, length)
        self._clear()

    def _clear(self) -> None:
        for _, source in self._asked:
            if isinstance(source, Future):
                source.cancel()
        self.sequence = None
        self._cache.restoring.clear()
        self._asked.clear()
        self._unasked.clear()
