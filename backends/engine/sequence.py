"""A run of tokens and how far the model has got through it."""

from array import array
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from backends.base import CacheTier, Image
from backends.engine.runtime import Chunk, PlacedTile
from backends.engine.spans import Span


@dataclass(eq=False)
class Sequence:
    # The samples of one prompt share one array, as `tokens` too until each gains a token.
    prompt: "array[int]"
    tokens: "array[int]"
    # The first position whose logits are still needed. The cache cannot stand in for those.
    next_row: int
    owner: str = ""
    scope: str = ""
    adapter: str = ""
    # The `dropped` tokens that follow the first `anchor` have slid out of the model's view.
    anchor: int = 0
    dropped: int = 0
    # No chunk crosses this position, so that what follows is computed as a fork would.
    pause_at: int = 0
    slot: int = -1
    computed: int = 0
    # The tokens that the cache supplied when the sequence last started.
    reused: int = 0
    tier: CacheTier = "live"
    background: bool = False
    # How many of its first tokens later requests may share, if that is not its prompt.
    reusable: int = 0
    # Where a checkpoint is to be taken, with the chance that it will be used.
    marks: dict[int, float] = field(default_factory=dict)
    spans: list[Span] = field(default_factory=list)
    # The embeddings of the images that it is coming to, by tile.
    encoded: dict[Image, list[Any]] = field(default_factory=dict)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_writing(self) -> bool:
        return self.computed >= len(self.prompt)

    @property
    def position(self) -> int:
        """How many tokens its slot holds."""
        return self.computed - self.dropped if self.computed > self.anchor else self.computed

    def reach(self, computed: int) -> None:
        self.computed = computed + self.dropped if computed == self.anchor else computed

    def exact(self, length: int) -> int:
        """How many of its first `length` tokens are cached as a fresh start would have them."""
        return self.before_tile(min(length, self.anchor) if self.dropped else length)

    def place(self, spans: list[Span]) -> None:
        self.spans = spans
        self.anchor = self.before_tile(self.anchor)

    def span_at(self, index: int) -> Span | None:
        """The tile that the token at `index` belongs to."""
        at = bisect_right(self.spans, index, key=lambda span: span.end)
        return self.spans[at] if at < len(self.spans) and self.spans[at].start <= index else None

    def before_tile(self, length: int) -> int:
        """A cache cannot be cut inside a tile, whose tokens may all have one position."""
        return span.start if self.spans and (span := self.span_at(length)) else length

    def spans_ahead(self) -> list[Span]:
        at = bisect_right(self.spans, self.computed, key=lambda span: span.end)
        return [span for span in self.spans[at:] if self._is_in_view(span)]

    @property
    def image_scope(self) -> str:
        """No adapter changes how an image is encoded."""
        return self.scope.rpartition(" ")[0]

    @property
    def waits_for_image(self) -> bool:
        span = self.span_at(self.computed) if self.spans else None
        return span is not None and span.image not in self.encoded

    def chunk_end(self, wanted: int) -> int:
        """It stops at an image that is not encoded. A non-causal tile is a chunk by itself."""
        for span in self.spans_ahead():
            if span.start >= wanted:
                break
            if span.image not in self.encoded:
                return max(span.start, self.computed)
            if not span.tile.is_causal:
                return span.start if span.start > self.computed else span.end
        return wanted

    def chunk(self, end: int) -> Chunk:
        start, position, tiles, lag = self.computed, self.position, [], 0
        for span in filter(self._is_in_view, self.spans):
            if span.end <= start:
                lag += span.tile.tokens - span.tile.positions
            elif span.start < end:
                embeddings = self.encoded[span.image][span.number]
                tiles.append(PlacedTile(span.start - start + position, span.tile, embeddings))
        rows, tokens = max(0, end - self.next_row), self.tokens[start:end]
        return Chunk(self.slot, position, tokens, rows, self.adapter, tiles or (), lag)

    def drop(self, count: int) -> None:
        """Slide at least `count` more tokens out of view, and no part of a tile."""
        end = self.anchor + self.dropped + count
        self.dropped = (span.end if (span := self.span_at(end - 1)) else end) - self.anchor

    def append(self, token: int) -> None:
        if self.tokens is self.prompt:
            self.tokens = self.tokens[:]
        self.tokens.append(token)

    def _is_in_view(self, span: Span) -> bool:
        return not self.anchor <= span.start < self.anchor + self.dropped


def scope_of(scope: str, adapter: str) -> str:
    return f"{scope} {adapter}"


def common_prefix(first: "array[int]", second: "array[int]", limit: int) -> int:
    length = min(len(first), len(second), limit)
    if length == 0 or first[0] != second[0]:
        return 0
    differs = np.frombuffer(first, np.intc, length) != np.frombuffer(second, np.intc, length)
    position = int(differs.argmax())
    return position if differs[position] else length
