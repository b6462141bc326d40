"""Keeps users' text from being read as control tokens.

A prompt is one string by the time a chat template has run, with no record of who wrote
which part. So before rendering, BREAK goes into every control token that a user spelled.
Tokenizers look for control tokens first and delete BREAK second, so the spelling reaches
the model as ordinary text, tokenised with its neighbours.
"""

import re
from collections.abc import Iterable
from itertools import groupby

# Unicode noncharacters. There are two so that a BREAK in the input can itself be broken.
BREAK = "\ufdd0\ufdd1"
_SLICE = 2**14


def any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of `words`, shaped as a trie: some models have thousands."""
    ordered = sorted(set(words))
    if not ordered:
        return "(?!)"
    if len(ordered) == 1:
        return re.escape(ordered[0])
    branches = [
        re.escape(first) + any_of(word[1:] for word in group)
        for first, group in groupby(filter(None, ordered), key=lambda word: word[0])
    ]
    return f"(?:{'|'.join(branches)}){'' if ordered[0] else '?'}"


class Escaper:
    def __init__(self, control_tokens: Iterable[str] = ()) -> None:
        words = [BREAK, *control_tokens]
        # Looking ahead finds spellings that overlap, too.
        self._opening = re.compile(f"(?={any_of(words)}).", re.DOTALL)
        self._reach = max(map(len, words))

    def escape(self, text: str) -> str:
        return sub_in_slices(self._opening, rf"\g<0>{BREAK}", text, self._reach)


def sub_in_slices(pattern: re.Pattern[str], replacement: str, text: str, reach: int) -> str:
    """For a pattern that takes one character, and looks less than `reach` past it.

    One call on a long text would keep all other threads from the interpreter for a second.
    """
    if len(text) <= _SLICE:
        return pattern.sub(replacement, text) if pattern.search(text) else text
    parts = []
    for start in range(0, len(text), _SLICE):
        own, ahead = text[start : start + _SLICE], text[start + _SLICE : start + _SLICE + reach]
        whole = pattern.sub(replacement, own + ahead)
        parts.append(whole.removesuffix(pattern.sub(replacement, ahead)))
    return "".join(parts)


def unescape(text: str) -> str:
    return text.replace(BREAK, "")


def looks_like_control(spelling: str) -> bool:
    """Some tokenizers, DeepSeek's among them, do not flag their turn markers as special."""
    return re.fullmatch(r"<[|\uff5c].+[|\uff5c]>|<(start|end)_of_turn>", spelling) is not None


def looks_like_tag(spelling: str) -> bool:
    """Other added tokens are words, letters and runs of spaces."""
    return len(spelling.strip()) > 2 and re.search(r"[<>\[\]\uff5c\u25c1]", spelling) is not None
