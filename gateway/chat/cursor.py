"""Reads text that is still arriving.

A reader is a generator that yields whenever it needs more text, so it is written as if it
had the whole reply, and gives the same result wherever the text was split.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

_JSON_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)


class Cursor:
    def __init__(self) -> None:
        # Once set, no method yields again.
        self.ended = False
        self._text, self._at = "", 0

    def add(self, text: str, *, last: bool) -> None:
        self._text, self._at, self.ended = self._text[self._at :] + text, 0, last

    def peek(self, count: int, offset: int = 0) -> Reading[str]:
        """The characters that come next. There are fewer only if the text ends."""
        while len(self._text) < self._at + offset + count and not self.ended:
            yield
        return self._text[self._at + offset : self._at + offset + count]

    def read(self, count: int) -> str:
        """Consume characters that have arrived."""
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        return text

    def take(self, *options: str) -> Reading[str | None]:
        """Consume the first of `options` that comes next, if any does."""
        for option in options:
            while len(seen := self._text[self._at : self._at + len(option)]) < len(option):
                if self.ended or not option.startswith(seen):
                    break
                yield
            if seen == option:
                return self.read(len(option))
        return None

    def ends_within(self, mark: str) -> bool:
        """Whether all that is left of the text is the start of `mark`."""
        return self.ended and mark.startswith(self._text[self._at : self._at + len(mark) + 1])

    def span(self, run: re.Pattern[str]) -> Reading[str]:
        """Consume all that `run`, a repeated class of characters, matches."""
        parts = []
        while True:
            found = run.match(self._text, self._at)
            parts.append(self.read(len(found[0]) if found else 0))
            if self._at < len(self._text) or self.ended:
                return "".join(parts)
            yield

    def before(self, marks: tuple[str, ...], sink: Sink) -> Reading[bool]:
        """Pass text on up to the first of `marks`, and say if one came.

        If the text ends with what could have been the start of one, that much is left.
        """
        pattern = _whole_or_begun(marks)
        while True:
            found = pattern.search(self._text, self._at)
            sink(self.read((found.start() if found else len(self._text)) - self._at))
            if (found and found["whole"]) or self.ended:
                return bool(found and found["whole"])
            yield

    def until(self, mark: str, sink: Sink) -> Reading[bool]:
        """As `before`, and consume the mark."""
        return (yield from self.before((mark,), sink)) and bool(self.read(len(mark)))

    def json_object(self, sink: Sink) -> Reading[bool]:
        """Pass on one JSON object, which a grammar has kept well formed, and say if it closed."""
        depth, in_string = 0, False
        while True:
            end = len(self._text)
            for match in _JSON_STRUCTURE.finditer(self._text, self._at):
                if match[0] == "\\" and not self.ended:
                    end = match.start()
                elif match[0] == '"':
                    in_string = not in_string
                elif match[0] in "{}" and not in_string:
                    depth += 1 if match[0] == "{" else -1
                    if depth == 0:
                        sink(self.read(match.end() - self._at))
                        return True
            sink(self.read(end - self._at))
            if self.ended:
                return False
            yield


@lru_cache(maxsize=256)
def _whole_or_begun(marks: tuple[str, ...]) -> re.Pattern[str]:
    """Finds a mark, or the start of one that the text so far ends with."""
    whole = "|".join(map(re.escape, marks)) or "(?!)"
    begun = "|".join(re.escape(mark[:size]) for mark in marks for size in range(1, len(mark)))
    # Looking at one character first lets the search skip ordinary text quickly.
    first = "|".join(re.escape(mark[0]) for mark in marks)
    return re.compile(rf"(?={first})(?:(?P<whole>{whole})|(?:{begun or '(?!)'})\Z)")
