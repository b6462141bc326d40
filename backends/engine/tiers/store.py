"""The two tiers as one store of pieces. Only the engine's thread calls it."""

import time
from collections import deque
from concurrent.futures import Future
from pathlib import Path

from backends.engine.runtime import Saved
from backends.engine.tiers.disk import Disk
from backends.engine.tiers.index import Entry, Index
from backends.engine.tiers.pieces import Piece, Worth

# Copies that wait for the disk, beyond which no more are made.
_MOST_WAITING_BYTES = 256 * 2**20
# In memory, a piece that is worth twice as much stays this much longer.
_HALF_LIFE_SECONDS = 600
# Prompts that have been seen only once may fill the disk tier twice over at once, and then once in
# this long. Or a busy server would wear its disk out with prompts that never come back.
_REFILL_SECONDS = 3600


class Store:
    def __init__(self, most_memory_bytes: int, disk: Disk | None) -> None:
        self.index = Index()
        self.disk = disk
        self.memory_bytes = 0
        self._most_memory_bytes = most_memory_bytes
        self._in_memory: set[Entry] = set()
        self._on_disk: dict[Path, Entry] = {}
        self._writes: deque[tuple[Entry, Future[None]]] = deque()
        self._writing: set[Entry] = set()
        self._waiting_bytes = 0
        self._written, self._written_at = 0.0, time.monotonic()
        self.collect()

    @property
    def is_writing(self) -> bool:
        return bool(self._writes)

    @property
    def is_backed_up(self) -> bool:
        return self._waiting_bytes >= _MOST_WAITING_BYTES

    def add(self, owner: str, piece: Piece, data: Saved, worth: Worth) -> None:
        shorter = self.index.covered_by(piece)
        for each in shorter:
            self._forget(each)
        entry = self.index.add(Entry(piece, len(data), worth))
        self._hold(entry, data)
        if not self.is_backed_up and self._may_write_new(entry.size):
            self._write(owner, entry, [each.path for each in shorter if each.path])
        self._trim()

    def use(self, entries: list[Entry], work: float) -> None:
        now = time.time()
        for entry in entries:
            entry.worth = entry.worth.after_use(work, now)
        if self.disk and entries:
            self.disk.note_uses({each.path: each.worth for each in entries if each.path})

    def write_again(self, owner: str, entries: list[Entry]) -> None:
        """Those that have come back, if the disk has lost them or had no room."""
        for entry in entries:
            if entry.path is None and entry not in self._writing:
                self._write(owner, entry, [])

    def keep(self, entry: Entry, data: Saved) -> None:
        """For what has been read from the disk."""
        if entry.data is None and self.index.get(entry.piece) is entry:
            self._hold(entry, data)
            self._trim()

    def discard(self, entry: Entry) -> None:
        """For one that has turned out to be of no use."""
        if self.disk and entry.path:
            self.disk.discard(entry.path)
        self._forget(entry)

    def collect(self) -> None:
        """Takes in what the disk's threads have done."""
        finished = []
        while self._writes and self._writes[0][1].done():
            finished.append(self._writes.popleft()[0])
        # After those are known, so that their news is here.
        while self.disk and not self.disk.news.empty():
            path, stored = self.disk.news.get()
            if stored and stored.piece:
                self._found(path, Entry(stored.piece, stored.size, stored.worth))
            elif (entry := self._on_disk.pop(path, None)) and entry.path == path:
                entry.path = None
                if entry.data is None:
                    self.index.remove(entry)
        if finished:
            self._writing.difference_update(finished)
            self._waiting_bytes -= sum(each.size for each in finished)
            self._trim()

    def _found(self, path: Path, found: Entry) -> None:
        entry = self._on_disk[path] = self.index.get(found.piece) or self.index.add(found)
        entry.path = path
        entry.worth = max(entry.worth, found.worth, key=lambda each: each.used_at)

    def _may_write_new(self, size: int) -> bool:
        most, now = self.disk.limits.size_bytes if self.disk else 0, time.monotonic()
        self._written = max(0, self._written - most * (now - self._written_at) / _REFILL_SECONDS)
        self._written_at = now
        if may := self._written + size <= 2 * most:
            self._written += size
        return may

    def _write(self, owner: str, entry: Entry, replaces: list[Path]) -> None:
        if self.disk and entry.data is not None:
            done = self.disk.write(owner, entry.piece, entry.data, entry.worth, replaces)
            self._writes.append((entry, done))
            self._writing.add(entry)
            self._waiting_bytes += entry.size

    def _hold(self, entry: Entry, data: Saved) -> None:
        entry.data = data
        self._in_memory.add(entry)
        self.memory_bytes += _held_bytes(entry)

    def _trim(self) -> None:
        """Those that wait for the disk stay until they are written, and are not counted."""
        most = self._most_memory_bytes
        if self.memory_bytes - self._waiting_bytes <= most:
            return
        leavers = sorted(
            self._in_memory - self._writing,
            key=lambda each: each.worth.rank(each.piece, _HALF_LIFE_SECONDS),
        )
        for entry in leavers:
            # A little more than is needed, so that not every new piece sorts them all.
            if self.memory_bytes - self._waiting_bytes <= most - most // 32:
                break
            self._drop_data(entry)
            if entry.path is None:
                self.index.remove(entry)

    def _drop_data(self, entry: Entry) -> None:
        if entry in self._in_memory:
            self._in_memory.remove(entry)
            self.memory_bytes -= _held_bytes(entry)
            entry.data = None

    def _forget(self, entry: Entry) -> None:
        self._drop_data(entry)
        self.index.remove(entry)


def _held_bytes(entry: Entry) -> int:
    """With its tokens and its objects, since a recurrent model's cells are empty."""
    return entry.size + 2048
