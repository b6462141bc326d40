"""Reads text that is still arriving.

A reader is a generator that yields whenever it needs more text, so it is written as if it
had the whole reply, and gives the same result wherever the text was split.
"""

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]


class Cursor:
    def __init__(self) -> None:
        self.text = ""
        # Once set, no method yields again.
        self.ended = False

    def take(self, options: Iterable[str]) -> Reading[str | None]:
        """Consume whichever of `options` comes next, if any does."""
        options = list(options)
        while True:
            if found := next(filter(self.text.startswith, options), None):
                self.text = self.text[len(found) :]
                return found
            if self.ended or not any(option.startswith(self.text) for option in options):
                return None
            yield

    def skip(self, characters: str, most: int) -> Reading[str]:
        skipped = ""
        while len(skipped) < most and (found := (yield from self.take(characters))):
            skipped += found
        return skipped

    def until(self, marker: str | None, sink: Sink, *, trim: bool = False) -> Reading[bool]:
        """Pass text on up to `marker`, and say if it came. `trim` drops whitespace before it."""
        while True:
            before, found, after = self.text.partition(marker) if marker else (self.text, "", "")
            if found:
                sink(before.rstrip() if trim else before)
                self.text = after
                return True
            safe = self.text if self.ended else self._before_any_start_of(marker, trim)
            sink(safe)
            self.text = self.text[len(safe) :]
            if self.ended:
                return False
            yield

    def word(self, marker: str) -> Reading[str | None]:
        """The whole text up to `marker`, or None if the reply ends first."""
        parts: list[str] = []
        found = yield from self.until(marker, parts.append)
        return "".join(parts) if found else None

    def json_object(self, sink: Sink) -> Reading[bool]:
        """Pass on one JSON object, which a grammar has kept well formed, and say if it closed."""
        depth, in_string = 0, False
        while True:
            end = len(self.text)
            for match in re.finditer(r'\\.?|["{}]', self.text, re.DOTALL):
                if match[0] == "\\" and not self.ended:
                    end = match.start()
                elif match[0] == '"':
                    in_string = not in_string
                elif match[0] in "{}" and not in_string:
                    depth += 1 if match[0] == "{" else -1
                    if depth == 0:
                        sink(self.text[: match.end()])
                        self.text = self.text[match.end() :]
                        return True
            sink(self.text[:end])
            self.text = self.text[end:]
            if self.ended:
                return False
            yield

    def _before_any_start_of(self, marker: str | None, trim: bool) -> str:
        if marker is None:
            return self.text
        sizes = range(min(len(marker) - 1, len(self.text)), 0, -1)
        held = next((size for size in sizes if self.text.endswith(marker[:size])), 0)
        safe = self.text[: len(self.text) - held]
        return safe.rstrip() if trim else safe
