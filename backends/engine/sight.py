"""What an engine knows of images: their tokens, and their embeddings for those that need them.

An image is encoded only when a running sequence has it ahead, so not if the prefix cache has it.
"""

import threading
import time
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from cachetools import LRUCache, cached
from PIL.Image import Image as Picture

from backends.base import Image
from backends.engine.encoding import Encoding
from backends.engine.runtime import Tower
from backends.engine.sequence import Sequence
from backends.engine.spans import Layout, Span, find_spans
from backends.errors import BackendError, RequestError
from backends.images import decode

KEPT_EMBEDDING_BYTES = 256 * 2**20
_KEPT_LAYOUTS = 4096
# Of images that have been laid out and not yet encoded, so that they are decoded once.
_KEPT_PIXELS = 2**24
# Each holds its pixels meanwhile.
_MOST_AT_ONCE = 4
_POLL_SECONDS = 0.005

# A scope and an image. One scope must not learn by the clock what another has sent.
Key = tuple[str, Image]


@dataclass
class _Task:
    owner: str
    encoding: Encoding
    sequences: set[Sequence] = field(default_factory=set)


class Sight:
    def __init__(self, tower: Tower, batch_tokens: int) -> None:
        self._tower, self._batch_tokens = tower, batch_tokens
        self._lock = threading.Condition()
        self._layouts = LRUCache[Key, Layout](_KEPT_LAYOUTS)
        self._layout = cached(self._layouts, key=_bare, condition=self._lock)(self._lay_out)
        self._pictures = LRUCache[Key, Picture](_KEPT_PIXELS, lambda p: p.width * p.height)
        self._kept = LRUCache[Key, list[Any]](KEPT_EMBEDDING_BYTES, _size_bytes)
        # The next to have a turn comes first.
        self._tasks: dict[Key, _Task] = {}

    def tokenize(self, scope: str, image: Image) -> list[int]:
        """For any thread. It is slow unless the image is known."""
        return self._layout(scope, image).tokens.tolist()

    def knows(self, scope: str, images: Iterable[Image]) -> bool:
        with self._lock:
            return all((scope, image) in self._layouts for image in images)

    def find(self, scope: str, images: Iterable[Image], tokens: "array[int]") -> list[Span]:
        return find_spans(tokens, {image: self._layout(scope, image) for image in images})

    def work(self, running: list[Sequence], seconds: float) -> dict[Sequence, BackendError]:
        """Gives sequences what they wait for, and encodes for a while. Returns those that fail."""
        deadline, failures = time.monotonic() + seconds, {}
        self._supply_all(running)
        while (left := deadline - time.monotonic()) > 0 and (key := self._next(running)):
            task = self._tasks[key] = self._tasks.pop(key)
            task.encoding.advance(left)
            if task.encoding.is_done:
                failures |= self._finish(key)
                self._supply_all([each for each in running if each not in failures])
                break
        return failures

    def forget(self, sequence: Sequence) -> None:
        for key, task in list(self._tasks.items()):
            task.sequences.discard(sequence)
            if not task.sequences:
                self._tasks.pop(key).encoding.abandon()

    def _lay_out(self, scope: str, image: Image) -> Layout:
        picture = decode(image.data)
        key = _, bare = _bare(scope, image)
        layout = Layout(bare, self._tower.lay_out(picture, image.detail))
        for tile in (span.tile for span in layout.spans):
            if not tile.is_causal and tile.tokens > self._batch_tokens:
                needed = f"the model's `batch_tokens` to be at least {tile.tokens}"
                raise RequestError(f"cannot be read in one pass, which needs {needed}")
        if picture.width * picture.height <= _KEPT_PIXELS:
            with self._lock:
                self._pictures[key] = picture
        return layout

    def _supply_all(self, running: list[Sequence]) -> None:
        for sequence in sorted((s for s in running if s.spans), key=lambda s: s.background):
            ahead = dict.fromkeys(span.image for span in sequence.spans_ahead())
            sequence.encoded = {i: tiles for i, tiles in sequence.encoded.items() if i in ahead}
            for image in ahead:
                if image not in sequence.encoded and not self._supply(sequence, image):
                    break

    def _supply(self, sequence: Sequence, image: Image) -> bool:
        key, owner = _bare(sequence.image_scope, image), sequence.owner
        if key in self._kept:
            sequence.encoded[image] = self._kept[key]
            return True
        # An owner's live request need not wait for its own batch.
        owner += " in the background" * sequence.background
        owners = [task.owner for task in self._tasks.values()]
        if key not in self._tasks and owner not in owners and len(owners) < _MOST_AT_ONCE:
            count = len(self._layout(key[0], image).spans)
            self._tasks[key] = _Task(owner, Encoding(partial(self._encode, key, image), count))
        if key in self._tasks:
            self._tasks[key].sequences.add(sequence)
        return False

    def _encode(self, key: Key, image: Image, pause: Callable[[], None]) -> Iterable[Any]:
        with self._lock:
            picture = self._pictures.pop(key, None)
        return self._tower.encode(picture or decode(image.data), image.detail, pause)

    def _next(self, running: list[Sequence]) -> Key | None:
        """Images take turns by the tile, and live ones go first."""

        def rank(key: Key) -> tuple[bool, bool]:
            task = self._tasks[key]
            return not task.encoding.is_inside_a_tile, all(s.background for s in task.sequences)

        # If nothing else can be done, waiting is better than spinning.
        patience = _POLL_SECONDS * all(each.waits_for_image for each in running)
        keys = sorted(self._tasks, key=rank)
        return next((key for key in keys if self._tasks[key].encoding.is_ready(patience)), None)

    def _finish(self, key: Key) -> dict[Sequence, BackendError]:
        task = self._tasks.pop(key)
        if error := task.encoding.error:
            return dict.fromkeys(task.sequences, error)
        if _size_bytes(tiles := task.encoding.tiles) <= self._kept.maxsize:
            self._kept[key] = tiles
        for sequence in task.sequences:
            sequence.encoded[key[1]] = tiles
        return {}


def _bare(scope: str, image: Image) -> Key:
    """It equals the image, and keeps no file in memory."""
    return scope, replace(image, data=b"")


def _size_bytes(tiles: list[Any]) -> int:
    return sum(each.nbytes for each in tiles)
