"""The two tiers as one store of pieces. Only the engine's thread calls it."""

from concurrent.futures import Future
from itertools import takewhile
from pathlib import Path

from backends.engine.runtime import Saved
from backends.engine.tiers.disk import Disk, Offer
from backends.engine.tiers.index import Entry, Index
from backends.engine.tiers.pieces import Piece, Worth

# Copies that wait for the disk, beyond which no more are made.
_MOST_WAITING_BYTES = 256 * 2**20
# In memory, a piece that is worth twice as much stays this much longer.
_HALF_LIFE_SECONDS = 600


class Store:
    def __init__(self, most_memory_bytes: int, disk: Disk | None) -> None:
        self.index = Index()
        self.disk = disk
        self.memory_bytes = 0
        self._most_memory_bytes = most_memory_bytes
        self._in_memory: set[Entry] = set()
        self._on_disk: dict[Path, Entry] = {}
        # In the order in which they end.
        self._writes: dict[Entry, Future[None]] = {}
        self._waiting_bytes = 0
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
        if not self.is_backed_up:
            self._write(owner, entry, True, [each.path for each in shorter if each.path])
        self._trim()

    def use(self, entries: list[Entry], work: float, now: float) -> None:
        for entry in entries:
            entry.worth = entry.worth.after_use(work, now)
        if self.disk and entries:
            self.disk.note_uses({each.path: each.worth for each in entries if each.path})

    def write_again(self, owner: str, entries: list[Entry], new: set[Piece]) -> None:
        """Those that are worth more than before, if the disk has lost them or had no room."""
        for entry in entries:
            if entry.path is None:
                self._write(owner, entry, entry.piece in new, [])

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
        finished = list(takewhile(lambda entry: self._writes[entry].done(), self._writes))
        # After those are known, so that their news is here.
        while self.disk and not self.disk.news.empty():
            path, stored = self.disk.news.get()
            if stored and stored.piece:
                self._found(path, Entry(stored.piece, stored.size, stored.worth))
            elif (entry := self._on_disk.pop(path, None)) and entry.path == path:
                entry.path = None
                if entry.data is None:
                    self.index.remove(entry)
        for entry in finished:
            del self._writes[entry]
            self._waiting_bytes -= entry.size
        if finished:
            self._trim()

    def _found(self, path: Path, found: Entry) -> None:
        entry = self._on_disk[path] = self.index.get(found.piece) or self.index.add(found)
        entry.path = path
        entry.worth = max(entry.worth, found.worth, key=lambda each: each.used_at)

    def _write(self, owner: str, entry: Entry, is_new: bool, replaces: list[Path]) -> None:
        if self.disk and entry.data is not None:
            if not self._writes.pop(entry, None):
                self._waiting_bytes += entry.size
            offer = Offer(owner, entry.piece, entry.data, entry.worth, is_new, replaces)
            self._writes[entry] = self.disk.write(offer)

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
            self._in_memory - self._writes.keys(),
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
