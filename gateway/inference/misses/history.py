"""The latest prompts of each key, kept in memory to compare the next one with."""

import sys
from array import array
from bisect import bisect, insort
from collections import deque
from dataclasses import dataclass, field
from typing import AnyStr

from cachetools import LRUCache

PROMPTS_A_KEY = 32
_MOST_BYTES = 2**26
_TOKEN_BYTES = array("q").itemsize
# What Python spends on a prompt beside its contents.
_OVERHEAD_BYTES = 256


@dataclass(frozen=True, order=True, slots=True)
class Prompt:
    # As bytes, which compare at the speed of memory.
    packed: bytes
    # These two are a chat's only.
    text: str = field(default="", compare=False)
    tool_hashes: tuple[int, ...] = field(default=(), compare=False)

    @classmethod
    def of(cls, tokens: list[int], text: str = "", tool_hashes: tuple[int, ...] = ()) -> "Prompt":
        return cls(array("q", tokens).tobytes(), text, tool_hashes)

    @property
    def length(self) -> int:
        return len(self.packed) // _TOKEN_BYTES

    def shared_tokens(self, other: "Prompt") -> int:
        return common_length(self.packed, other.packed) // _TOKEN_BYTES


def common_length(first: AnyStr, second: AnyStr) -> int:
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


class _Prompts:
    def __init__(self) -> None:
        # In this order, the prompt that shares most with a new one is one of its two neighbours.
        self.ordered: list[Prompt] = []
        self.by_age: deque[Prompt] = deque()
        self.size = 0

    def add(self, prompt: Prompt) -> None:
        at = bisect(self.ordered, prompt)
        if at and prompt.packed.startswith(self.ordered[at - 1].packed):
            self._remove(self.ordered[at - 1])
        insort(self.ordered, prompt)
        self.by_age.append(prompt)
        self.size += _size(prompt)
        # One key may fill only a part of the history.
        while len(self.by_age) > PROMPTS_A_KEY or self.size > _MOST_BYTES // 4:
            self._remove(self.by_age[0])

    def _remove(self, prompt: Prompt) -> None:
        self.size -= _size(self.ordered.pop(bisect(self.ordered, prompt) - 1))
        self.by_age.remove(prompt)


def _size(prompt: Prompt) -> int:
    contents = len(prompt.packed) + sys.getsizeof(prompt.text) + 40 * len(prompt.tool_hashes)
    return _OVERHEAD_BYTES + contents


class PromptHistory:
    def __init__(self) -> None:
        self._prompts = LRUCache[tuple[str, str], _Prompts](_MOST_BYTES, lambda each: each.size)

    def nearest(self, key_id: str, model: str, prompt: Prompt) -> Prompt | None:
        """The one that shares the longest start with it. Of two such, the shorter."""
        if (prompts := self._prompts.get((key_id, model))) is None:
            return None
        at = bisect(prompts.ordered, prompt)
        neighbours = prompts.ordered[max(0, at - 1) : at + 1]
        return max(neighbours, key=lambda p: (p.shared_tokens(prompt), -p.length), default=None)

    def add(self, key_id: str, model: str, prompt: Prompt) -> None:
        prompts = self._prompts.pop((key_id, model), None) or _Prompts()
        prompts.add(prompt)
        self._prompts[key_id, model] = prompts
