"""The chunks of one forward pass, and what is left of its budget."""

from collections.abc import Container
from dataclasses import dataclass, field

from backends.engine.runtime import Chunk
from backends.engine.sequence import Sequence


@dataclass
class Batch:
    tokens_left: int
    rows_left: int
    context: int
    only: Container[Sequence] | None = None
    # The only adapter that may be in it, or None for any.
    adapter: str | None = None
    # The last this many of `tokens_left` go only to a prompt that they finish.
    reserve: int = 0
    chunks: dict[Sequence, Chunk] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._most_tokens = self.tokens_left

    @property
    def full(self) -> bool:
        return self.tokens_left == 0 or self.rows_left == 0

    @property
    def room(self) -> int:
        """How many more tokens the runtime would take."""
        return self._most_tokens - sum(len(chunk.tokens) for chunk in self.chunks.values())

    def add(self, sequence: Sequence) -> None:
        start, position = sequence.computed, sequence.position
        if sequence.spans and (self.full or sequence.waits_for_image):
            return
        if sequence.pending > self.tokens_left:
            self.tokens_left, self.reserve = max(0, self.tokens_left - self.reserve), 0
        end = min(
            len(sequence.tokens),
            start + min(self.tokens_left, self.context - position),
            sequence.next_row + self.rows_left,
        )
        anchor = sequence.anchor if sequence.dropped else 0
        for stop in (sequence.pause_at, anchor, *sequence.marks):
            if start < stop < end:
                end = stop
        is_wanted = self.only is None or sequence in self.only
        if end > start and is_wanted and self.adapter in (None, sequence.adapter):
            end = self._end_among_tiles(sequence, end) if sequence.spans else end
            chunk = self.chunks[sequence] = sequence.chunk(end)
            self.tokens_left = max(0, self.tokens_left - len(chunk.tokens))
            self.rows_left -= chunk.rows

    def _end_among_tiles(self, sequence: Sequence, end: int) -> int:
        """A tile that cannot be cut may overrun the step's budget, or put the others off a step."""
        end = sequence.chunk_end(end)
        if end - sequence.computed > self.room:
            self.chunks.clear()
        return end

    def redo(self, sequence: Sequence) -> None:
        """For a sequence that has gained a mark since it was added."""
        if chunk := self.chunks.pop(sequence, None):
            self.tokens_left = min(self.tokens_left + len(chunk.tokens), self.room)
            self.rows_left += chunk.rows
            self.add(sequence)
