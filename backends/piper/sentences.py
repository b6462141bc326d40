"""Cuts a text into pieces that are each spoken in a moment."""

import re
from collections.abc import Iterator, Sequence
from typing import TypeVar

S = TypeVar("S", str, list[str])

# Piper would read what follows two brackets as phonemes, and eSpeak obeys control characters.
_NOT_TEXT = re.compile(r"[\x00-\x08\x0e-\x1f\x7f\ufeff]|(?<=\[)(?=\[)")
_PARAGRAPH_END = re.compile(r"(?<=\n)(?=[ \t\r]*\n)")
_PASSAGE_CHARACTERS = 600
# Where to cut, from the best place to the worst.
_MARKS = (".!?。！？", ",;:，；\n", " ")  # noqa: RUF001


def passages(text: str) -> Iterator[str]:
    """Together they are the whole text."""
    for paragraph in _PARAGRAPH_END.split(text):
        yield from shortened(paragraph, _PASSAGE_CHARACTERS, _PASSAGE_CHARACTERS)


def as_plain_text(text: str) -> str:
    return _NOT_TEXT.sub(" ", text)


def shortened(items: S, first: int, most: int) -> Iterator[S]:
    """Characters or phonemes, in parts of at most `most`. The first has at most `first`."""
    start, limit = 0, first
    while len(items) - start > limit:
        end = start + _cut(items[start : start + limit + 1])
        yield items[start:end]
        start, limit = end, most
    yield items[start:]


def _cut(items: Sequence[str]) -> int:
    """In ASCII a mark counts only before a space, which 3.14 and 1,000 do not have."""
    for marks in _MARKS:
        for at in range(len(items) - 1, len(items) // 4, -1):
            mark = items[at - 1]
            if mark in marks and (items[at].isspace() or mark.isspace() or not mark.isascii()):
                return at
    return len(items) - 1
