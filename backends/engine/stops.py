"""Turns tokens' bytes into text that is safe to send: whole characters, no part of a stop."""

import codecs
from collections import deque
from collections.abc import Sequence

from backends.base import TokenScore

_Decoder = codecs.getincrementaldecoder("utf-8")


class TextStream:
    def __init__(
        self, stops: Sequence[str], *, strip_space: bool = False, keep_stop: bool = False
    ) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._keep_stop = keep_stop
        self._strip_space = strip_space
        self._decoder = _Decoder("replace")
        self._held = ""
        self._sent = 0
        # Scores wait with their text, each beside the position of its first character.
        self._scores: deque[tuple[int, TokenScore]] = deque()
        # The start and end of each held spelling that is there only for a stop to match.
        self._hidden: deque[tuple[int, int]] = deque()

    def push(
        self, piece: bytes, score: TokenScore | None = None, *, hidden: str = ""
    ) -> tuple[str, list[TokenScore]]:
        """Add a token, and return what may be sent now.

        `hidden` is the spelling of a token that has no text. A stop that has all of it can match.
        """
        if self._strip_space and piece:
            piece, self._strip_space = piece.removeprefix(b" "), False
        if score is not None:
            self._scores.append((self._sent + len(self._held), score))
        self._held += self._decoder.decode(piece)
        if hidden and any(hidden in stop for stop in self._stops):
            position = self._sent + len(self._held)
            self._hidden.append((position, position + len(hidden)))
            self._held += hidden
        if (span := self._find_stop()) is None:
            return self._release(self._first_possible_stop())
        end, start = span
        self.matched = self._held[start:end]
        return self._release(len(self._held) if self._keep_stop else start)

    @property
    def stopped(self) -> bool:
        return self.matched is not None

    def flush(self) -> tuple[str, list[TokenScore]]:
        """What was held for a stop that never came. Half a character is dropped."""
        if self.stopped:
            return "", []
        return self._shown(len(self._held)), [score for _, score in self._scores]

    def _find_stop(self) -> tuple[int, int] | None:
        # The first to end wins, so the result does not depend on where tokens were split.
        starts = ((self._held.find(stop), stop) for stop in self._stops)
        spans = [(start + len(stop), start) for start, stop in starts if start >= 0]
        return min(spans, default=None)

    def _first_possible_stop(self) -> int:
        first = len(self._held)
        for stop in self._stops:
            start = self._held.find(stop[0], max(0, len(self._held) - len(stop)), first)
            while start >= 0 and not stop.startswith(self._held[start:]):
                start = self._held.find(stop[0], start + 1, first)
            if start >= 0:
                first = start
        return first

    def _shown(self, length: int) -> str:
        text = self._held[:length]
        for start, end in reversed(self._hidden):
            text = text[: max(0, start - self._sent)] + text[end - self._sent :]
        return text

    def _release(self, length: int) -> tuple[str, list[TokenScore]]:
        text, self._held = self._shown(length), self._held[length:]
        self._sent += length
        while self._hidden and self._hidden[0][1] <= self._sent:
            self._hidden.popleft()
        scores = []
        while self._scores and self._scores[0][0] < self._sent:
            scores.append(self._scores.popleft()[1])
        return text, scores
