"""Guesses that a reply goes on as some text does: its own prompt, or a client's prediction."""

from array import array
from itertools import takewhile

# A run of right guesses is the best sign of more. These are the chances of the next guess after
# a run of 0, 1, 2-3, 4-7, 8-15, 16-31 and more, until a reply has shown its own.
_LOOKUP_CHANCES = (0.1, 0.15, 0.35, 0.6, 0.8, 0.93, 0.97)
_PREDICTION_CHANCES = (0.1, 0.3, 0.7, 0.88, 0.94, 0.97, 0.98)
_LEARNING_RATE = 0.15
_LONGEST_SEARCHED = 8
_LOOKUP_WINDOW = 32_768
# An edit seldom skips further, so within this a single token is enough to find the place.
_NEARBY = 12


class Follower:
    def __init__(self, text: "array[int]", seen: int) -> None:
        self._text = text
        self._seen = seen
        # Where in the text the next token is expected, and how many before it have matched.
        self._cursor: int | None = None
        self._run = 0
        self._chances = list(_LOOKUP_CHANCES)

    def guess(self, most: int) -> tuple[list[int], list[float]]:
        """Tokens, and for each the chance that it and all before it are right."""
        if self._cursor is None:
            return [], []
        # An image's tokens are negative, and no reply has them.
        tokens = list(takewhile(lambda t: t >= 0, self._text[self._cursor : self._cursor + most]))
        chances, chance = [], 1.0
        for run in range(self._run, self._run + len(tokens)):
            chance *= self._chances[_grade(run)]
            chances.append(chance)
        return tokens, chances

    def _check(self, token: int) -> bool:
        """Whether it is the expected token. It costs nothing to learn this way without drafting."""
        if self._cursor is None or self._cursor >= len(self._text):
            self._cursor = None
            return False
        is_right, grade = self._text[self._cursor] == token, _grade(self._run)
        self._chances[grade] += (
            _LEARNING_RATE / max(1, grade - 1) * (is_right - self._chances[grade])
        )
        self._cursor = self._cursor + 1 if is_right else None
        self._run += 1
        return is_right


class Lookup(Follower):
    """Follows the latest place where the sequence has had its last few tokens before."""

    def see(self, tokens: "array[int]") -> None:
        self._text = tokens
        for token in tokens[self._seen :]:
            self._check(token)
        self._seen = len(tokens)
        if self._cursor is None:
            self._search()

    def _search(self) -> None:
        start = max(0, len(self._text) - _LOOKUP_WINDOW)
        earlier = self._text[start:-1].tobytes()
        for length in (2, 3, 4, _LONGEST_SEARCHED):
            if (at := _find(earlier, self._text[-length:], backwards=True)) is None:
                break
            self._cursor, self._run = start + at + length, length


class Prediction(Follower):
    """Follows a text from its start, and finds its place again after an edit."""

    def __init__(self, text: "array[int]", seen: int) -> None:
        super().__init__(text, seen)
        self._chances = list(_PREDICTION_CHANCES)
        self._bytes = text.tobytes()
        self._reply_starts = seen
        self._matched = bytearray(len(text))
        # The last place that was more than a coincidence.
        self._trusted = 0
        self._cursor, self._run = 0, _LONGEST_SEARCHED

    @property
    def counts(self) -> tuple[int, int]:
        """Its tokens that the reply has had, and those that it has not."""
        return self._matched.count(1), self._matched.count(0)

    def see(self, tokens: "array[int]") -> None:
        for end in range(self._seen + 1, len(tokens) + 1):
            if not self._check(tokens[end - 1]):
                self._search(tokens[max(self._reply_starts, end - _LONGEST_SEARCHED) : end])
            if self._cursor is not None and self._run > 1:
                first = max(0, self._cursor - min(self._run, _LONGEST_SEARCHED))
                self._matched[first : self._cursor] = b"\1" * (self._cursor - first)
                self._trusted = self._cursor if self._run > 3 else self._trusted
        self._seen = len(tokens)

    def _search(self, last: "array[int]") -> None:
        """The longest match wins, and then the first one ahead."""
        ahead = self._trusted
        for length in (_LONGEST_SEARCHED, 4, 3, 2, 1):
            wanted = last[-length:]
            end = ahead + _NEARBY * length if length < 3 else None
            at = _find(self._bytes, wanted, ahead, end)
            if at is None and length > 3:
                at = _find(self._bytes, wanted, backwards=True)
            if at is not None and len(wanted) == length:
                self._cursor, self._run = at + length, length
                return


def _grade(run: int) -> int:
    return min(run.bit_length(), len(_LOOKUP_CHANCES) - 1)


def _find(
    text: bytes,
    wanted: "array[int]",
    start: int = 0,
    end: int | None = None,
    *,
    backwards: bool = False,
) -> int | None:
    """Searching bytes takes microseconds, and needs no index to be built for each prompt."""
    size, needle = wanted.itemsize, wanted.tobytes()
    low, high = start * size, len(text) if end is None else end * size
    while (at := (text.rfind if backwards else text.find)(needle, low, high)) >= 0:
        if at % size == 0:
            return at // size
        low, high = (low, at + len(needle) - 1) if backwards else (at + 1, high)
    return None
