"""Tells a thought that is going round in circles from one that repeats itself for a reason.

A loop is one passage, written several times in a row with no change at all. Honest repetition
either changes something each time, as a count or a table does, or is not prose, as a row of zeros
or a run of code is not, or is what the prompt asked for.
"""

import re
from collections.abc import Callable, Iterator
from functools import cached_property

# The passage must come this many times, and its repeats must fill this many bytes.
TIMES, LEAST_BYTES = 4, 600
LONGEST_PASSAGE = 8192

# A list's item, a heading, a comment, indented code, a table's row or a statement.
_NOT_PROSE = re.compile(r"^(?:[-*+•#>/]|\d+[.)]\s|\s\s|\t)|[|\t]|[;{}]\s*$")
_SENTENCE_END = re.compile(r"[.!?…](?:\s|$)|[。\uff01\uff1f।؟]")
_WORD = re.compile(r"[^\W\d_]{2}")
_ONLY_WORDS = re.compile(r"(?:[^\W\d_]| )+")


class LoopDetector:
    def __init__(self, prompt: Callable[[], str]) -> None:
        """The prompt's text is asked for only once something repeats."""
        self._prompt = prompt

    def is_looping(self, thought: bytes | bytearray) -> bool:
        if not (size := repeating_bytes(thought)):
            return False
        return any(_letters(line) not in self._prompt_letters for line in _sentences(thought, size))

    @cached_property
    def _prompt_letters(self) -> str:
        return _letters(self._prompt())


def repeating_bytes(text: bytes | bytearray) -> int:
    """The length of the passage that `text` ends by repeating, or 0."""
    # Backwards, since only a forward search is linear for every input.
    tail = text[: -TIMES * LONGEST_PASSAGE - 1 : -1]
    size = tail.find(tail[:LEAST_BYTES], 1)
    return size if size > 0 and tail[size:].startswith(tail[: (TIMES - 1) * size]) else 0


def _sentences(thought: bytes | bytearray, size: int) -> Iterator[str]:
    """The lines of prose in one whole round of the passage."""
    # From the start of a line, if the passage has one. If not, it is all within one line.
    start = thought.find(b"\n", -2 * size, -size) + 1 or len(thought) - size
    is_code = thought.count(b"```", 0, start) % 2
    for line in thought[start : start + size].decode(errors="ignore").split("\n"):
        if "```" in line:
            is_code ^= line.count("```") % 2
        elif not (is_code or _NOT_PROSE.search(line)):
            yield from filter(_WORD.search, _whole_sentences(line, b"\n" not in thought[-size:]))


def _whole_sentences(line: str, wraps_round: bool) -> list[str]:
    """A passage that wraps round may start anywhere, even in the middle of a word."""
    if not wraps_round:
        return _SENTENCE_END.split(line)[:-1]
    # A model can stick on a word or two, and never end its sentence. Capitals alone are data.
    if _ONLY_WORDS.fullmatch(line) and not line.isupper():
        return (line * 2).split(" ")[1:-1]
    return _SENTENCE_END.split(line * 2)[1:-1]


def _letters(text: str) -> str:
    return re.sub(r"\W+", "", text).casefold()
