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

from backends.base import Generate, Image, Score
from backends.engine.encoding import Encoding
from backends.engine.pace import LONGEST_STEP_SECONDS
from backends.engine.runtime import Tower
from backends.engine.sequence import Sequence
from backends.engine.spans import Layout, Span, find_spans
from backends.errors import BackendError, RequestError
from backends.images import decode

KEPT_EMBEDDING_BYTES = 256 * 2**20
_KEPT_LAYOUTS = 4096
# Of images that have been laid out and not yet encoded, so that they are decoded once.
_KEPT_PIXELS = 2**24
# Of live images, and as many again of batches. Each holds its pixels meanwhile.
_MOST_AT_ONCE = 4
_POLL_SECONDS = 0.005
# Between two steps, images get as long as the last step took, and at least this.
TURN_SECONDS = 0.1
# Beside live replies, the images of batches get one part of the time in this many.
_BACKGROUND_PARTS = 16

# A scope and an image. One scope must not learn by the clock what another has sent.
Key = tuple[str, Image]
Failure = tuple[list[Sequence], BackendError]


@dataclass
class _Task:
    encoding: Encoding
    sequences: set[Sequence] = field(default_factory=set)

    @property
    def is_background(self) -> bool:
        return all(each.background for each in self.sequences)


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
        self._background_due = 0.0
        # When each owner's latest image was begun.
        self._began: dict[str, float] = {}

    def tokenize(self, scope: str, image: Image) -> list[int]:
        """For any thread. It is slow unless the image is known."""
        return self._layout(scope, image).tokens.tolist()

    def knows(self, scope: str, images: Iterable[Image]) -> bool:
        with self._lock:
            return all((scope, image) in self._layouts for image in images)

    def find(self, scope: str, images: Iterable[Image], tokens: "array[int]") -> list[Span]:
        return find_spans(tokens, {image: self._layout(scope, image) for image in images})

    def find_all(self, request: Generate | Score) -> list[list[Span]]:
        """For each prompt or stretch."""
        if isinstance(request, Score):
            prompts = request.inputs
        elif request.score_prompt or any(each[-1] < 0 for each in request.prompts):
            raise RequestError("a prompt with an image must end in text, and cannot be scored")
        else:
            prompts = request.prompts
        return [self.find(request.scope, request.images, array("i", each)) for each in prompts]

    def work(self, running: list[Sequence], last_step_seconds: float) -> Failure | None:
        """Gives sequences the embeddings that they wait for, and encodes for a while."""
        self._supply_all(running)
        seconds = max(TURN_SECONDS, min(last_step_seconds, LONGEST_STEP_SECONDS))
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0 and (key := self._next(running)):
            task = self._tasks[key] = self._tasks.pop(key)
            task.encoding.advance(left)
            if task.is_background:
                self._background_due = time.monotonic() + _BACKGROUND_PARTS * seconds
            if task.encoding.is_done:
                return self._finish(key, running)
        return None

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
        """The owner whose turn is longest ago goes first, or a few could keep every place."""
        seeing = (each for each in running if each.spans)
        for sequence in sorted(seeing, key=lambda s: (s.background, self._began.get(s.owner, 0))):
            ahead = dict.fromkeys(span.image for span in sequence.spans_ahead())
            sequence.encoded = {i: tiles for i, tiles in sequence.encoded.items() if i in ahead}
            for image in ahead:
                if image not in sequence.encoded and not self._supply(sequence, image):
                    break

    def _supply(self, sequence: Sequence, image: Image) -> bool:
        key = _bare(sequence.image_scope, image)
        if key in self._kept:
            sequence.encoded[image] = self._kept[key]
            return True
        if key not in self._tasks and self._may_begin(sequence):
            self._began[sequence.owner] = time.monotonic()
            count = len(self._layout(key[0], image).spans)
            self._tasks[key] = _Task(Encoding(partial(self._encode, key, image), count))
        if key in self._tasks:
            self._tasks[key].sequences.add(sequence)
        return False

    def _may_begin(self, sequence: Sequence) -> bool:
        """An owner has one image at a time. A live request waits for no batch's."""
        peers = [task for task in self._tasks.values() if task.is_background == sequence.background]
        owners = {each.owner for task in peers for each in task.sequences}
        return sequence.owner not in owners and len(peers) < _MOST_AT_ONCE

    def _encode(self, key: Key, image: Image, pause: Callable[[], None]) -> Iterable[Any]:
        with self._lock:
            picture = self._pictures.pop(key, None)
        return self._tower.encode(picture or decode(image.data), image.detail, pause)

    def _next(self, running: list[Sequence]) -> Key | None:
        """Images take turns by the tile, and live ones go first."""
        tasks, others = self._tasks, [each for each in running if not each.waits_for_image]
        is_held_back = time.monotonic() < self._background_due and any(
            not each.background for each in others
        )
        if is_held_back and all(task.is_background for task in tasks.values()):
            return None
        begun = [key for key in tasks if tasks[key].encoding.is_inside_a_tile]
        keys = begun or sorted(tasks, key=lambda key: tasks[key].is_background)
        # If nothing else can be done, waiting is better than spinning.
        patience = 0 if others else _POLL_SECONDS
        return next((key for key in keys if tasks[key].encoding.is_ready(patience)), None)

    def _finish(self, key: Key, running: list[Sequence]) -> Failure | None:
        task = self._tasks.pop(key)
        if error := task.encoding.error:
            return list(task.sequences), error
        if _size_bytes(tiles := task.encoding.tiles) <= self._kept.maxsize:
            self._kept[key] = tiles
        for sequence in task.sequences:
            sequence.encoded[key[1]] = tiles
        # The next image's pixels can be prepared during the step.
        self._supply_all(running)
        return None


def _bare(scope: str, image: Image) -> Key:
    """It equals the image, and keeps no file in memory."""
    return scope, replace(image, data=b"")


def _size_bytes(tiles: list[Any]) -> int:
    return sum(each.nbytes for each in tiles)
