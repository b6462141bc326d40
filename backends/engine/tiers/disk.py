"""The disk tier, as one worker sees it. All its file work is on threads of its own."""

import logging
import queue
import shutil
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from backends.engine.runtime import Saved
from backends.engine.tiers import files
from backends.engine.tiers.folder import File, Folder
from backends.engine.tiers.limits import DiskLimits
from backends.engine.tiers.pieces import Piece, Worth
from backends.system.logs import one_line

log = logging.getLogger(__name__)

# A small file counts as this share of the size limit, which bounds the time that a scan takes.
MOST_FILES = 50_000
# Other processes change the folder too. It is scanned at most this often, or after this worker
# has written this share of the limit. Making room frees the same share more than is needed.
_SCAN_SECONDS, _SHARE = 10.0, 1 / 16
_READERS = 2
# Prompts that have been seen only once may fill the tier twice over at once, and then once in
# this long. Or a busy server would wear its disk out with prompts that never come back.
_REFILL_SECONDS = 3600


class Stored(NamedTuple):
    size: int
    # None for a file that cannot be used.
    piece: Piece | None
    worth: Worth

    @property
    def rank(self) -> tuple[float, int]:
        return self.worth.rank(self.piece)


class Offer(NamedTuple):
    """A piece that is written if there is room for it."""

    owner: str
    piece: Piece
    data: Saved
    worth: Worth
    # Only one request has had it.
    is_new: bool
    replaces: list[Path]


class Disk:
    def __init__(self, limits: DiskLimits, model: str) -> None:
        """`model` is the name of this model's folders."""
        self.limits = limits
        # This model's files as they appear, and with None as they go.
        self.news: queue.SimpleQueue[tuple[Path, Stored | None]] = queue.SimpleQueue()
        self._folder, self._model = Folder(Path(limits.folder)), model
        self._reader, self._writer = ThreadPoolExecutor(_READERS), ThreadPoolExecutor(1)
        # The rest is the writer's alone.
        self._files: dict[Path, Stored] = {}
        # Of the usable ones. A piece of a shared scope may be filed under several owners.
        self._names: Counter[str] = Counter()
        self._total = self._written = 0
        self._wear, self._worn_at = 0.0, time.monotonic()
        self._next_scan = 0.0
        self._complaint = ""
        # Made now, so that a key which is revoked before the first write can be marked.
        with suppress(OSError):
            self._folder.root.mkdir(0o700, parents=True, exist_ok=True)
        self._scan()

    def read(self, path: Path) -> "Future[tuple[Saved, float]]":
        """The data, and the seconds that it took."""
        return self._reader.submit(self._read, path)

    def write(self, offer: Offer) -> "Future[None]":
        return self._writer.submit(self._write, offer)

    def note_uses(self, uses: dict[Path, Worth]) -> None:
        self._writer.submit(self._note_uses, uses)

    def discard(self, path: Path) -> None:
        self._writer.submit(self._remove, [path])

    def scan_if_due(self) -> None:
        if time.monotonic() > self._next_scan:
            self._next_scan = time.monotonic() + _SCAN_SECONDS
            self._writer.submit(self._scan)

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        self._writer.shutdown()

    def _read(self, path: Path) -> tuple[Saved, float]:
        began = time.perf_counter()
        return files.read(path), time.perf_counter() - began

    def _write(self, offer: Offer) -> None:
        owner, piece, data, worth, is_new, replaces = offer
        path = self._folder.path_of(owner, self._model, piece.name)
        stored, known = Stored(len(data), piece, worth), self._files.get(path)
        if known and known.piece:
            self._note_uses({path: worth})
            self._remove(replaces)
            return
        try:
            if not (self._may_write(offer) and self._make_room(stored)):
                return
            self._folder.prepare(path)
            files.write(path, piece, data, worth)
            self._record(path, stored._replace(size=path.stat().st_size))
            self._written += stored.size
            self._wear += stored.size if is_new else 0
            # The key may have been revoked during the write.
            self._remove([*replaces, path] if self._folder.is_revoked(owner) else replaces)
        except OSError as error:
            self._complain(error.strerror or one_line(error))

    def _may_write(self, offer: Offer) -> bool:
        most, now = self.limits.size_bytes, time.monotonic()
        self._wear = max(0, self._wear - most * (now - self._worn_at) / _REFILL_SECONDS)
        self._worn_at = now
        if offer.is_new and self._wear + len(offer.data) > 2 * most:
            return False
        # Without the piece before it, it could never be restored.
        is_reachable = not offer.piece.start or offer.piece.parent in self._names
        return is_reachable and not self._folder.is_revoked(offer.owner)

    def _make_room(self, new: Stored) -> bool:
        """Only by removing what is worth less."""
        limits, slack = self.limits, int(self.limits.size_bytes * _SHARE)
        if self._written > slack:
            self._scan()
        size = self._counted(new.size + files.MOST_OVERHEAD)
        self._folder.root.mkdir(0o700, parents=True, exist_ok=True)
        lacking = limits.min_free_bytes + size - shutil.disk_usage(self._folder.root).free
        if (needed := max(lacking, self._total + size - limits.size_bytes)) <= 0:
            return True
        rank, freed, leavers = new.rank, 0, []
        for path, stored in sorted(self._files.items(), key=lambda each: each[1].rank):
            if freed >= needed + slack or stored.rank >= rank:
                break
            leavers.append(path)
            freed += stored.size if lacking > 0 else self._counted(stored.size)
        self._remove(leavers)
        if freed < lacking:
            self._complain("the disk has less free space than `disk_cache_min_free`")
        return freed >= needed

    def _note_uses(self, uses: dict[Path, Worth]) -> None:
        for path, worth in uses.items():
            try:
                files.note_use(path, worth)
                self._record(path, self._files[path]._replace(worth=worth))
            except (FileNotFoundError, KeyError):
                self._record(path, None)
            except OSError as error:
                self._complain(error.strerror or one_line(error))

    def _scan(self) -> None:
        began = time.monotonic()
        found = {each.path: each for each in self._folder.files()}
        for path in self._files.keys() - found.keys():
            self._record(path, None)
        for path, file in found.items():
            known = self._files.get(path)
            if known is None or abs(known.worth.used_at - file.used_at) > 1:
                self._record(path, _described(file))
        now, self._written = time.monotonic(), 0
        self._next_scan = now + max(_SCAN_SECONDS, 100 * (now - began))

    def _remove(self, paths: list[Path]) -> None:
        for path in paths:
            self._record(path, None)
        self._folder.remove(paths)

    def _record(self, path: Path, stored: Stored | None) -> None:
        if before := self._files.pop(path, None):
            self._total -= self._counted(before.size)
            self._names[path.stem] -= bool(before.piece)
        if stored:
            self._files[path] = stored
            self._total += self._counted(stored.size)
            self._names[path.stem] += bool(stored.piece)
        if not self._names[path.stem]:
            del self._names[path.stem]
        if path.parent.name == self._model:
            self.news.put((path, stored))

    def _counted(self, size: int) -> int:
        return max(size, self.limits.size_bytes // MOST_FILES)

    def _complain(self, cause: str) -> None:
        if cause != self._complaint:
            self._complaint = cause
            log.warning("prompts are not being saved in %s: %s", self._folder.root, cause)


def _described(file: File) -> Stored:
    try:
        piece, work = files.describe(file.path)
    except OSError:
        return Stored(file.size, None, Worth(0, file.used_at))
    return Stored(file.size, piece, Worth(work, file.used_at))
