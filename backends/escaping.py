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
        # Looking ahead finds spellings that overlap, too.
        self._opening = re.compile(f"(?={any_of([BREAK, *control_tokens])}).", re.DOTALL)

    def escape(self, text: str) -> str:
        return self._opening.sub(rf"\g<0>{BREAK}", text)


def unescape(text: str) -> str:
    return text.replace(BREAK, "")


def looks_like_control(spelling: str) -> bool:
    """Some tokenizers, DeepSeek's among them, do not flag their turn markers as special."""
    return re.fullmatch(r"<[|\uff5c].+[|\uff5c]>|<(start|end)_of_turn>", spelling) is not None


def looks_like_tag(spelling: str) -> bool:
    """Other added tokens are words, letters and runs of spaces."""
    return len(spelling.strip()) > 2 and re.search(r"[<>\[\]\uff5c\u25c1]", spelling) is not None
