"""A run of tokens and how far the model has got through it."""

from array import array
from dataclasses import dataclass, field

import numpy as np

from backends.base import CacheTier


@dataclass(eq=False)
class Sequence:
    # The samples of one prompt share one array, as `tokens` too until each gains a token.
    prompt: "array[int]"
    tokens: "array[int]"
    # The first position whose logits are still needed. The cache cannot stand in for those.
    next_row: int
    owner: str = ""
    scope: str = ""
    adapter: str = ""
    # The `dropped` tokens that follow the first `anchor` have slid out of the model's view.
    anchor: int = 0
    dropped: int = 0
    # No chunk crosses this position, so that what follows is computed as a fork would.
    pause_at: int = 0
    slot: int = -1
    computed: int = 0
    # The tokens that the cache supplied when the sequence last started.
    reused: int = 0
    tier: CacheTier = "live"
    background: bool = False
    # How many of its first tokens later requests may share, if that is not its prompt.
    reusable: int = 0
    # Where a checkpoint is to be taken, with the chance that it will be used.
    marks: dict[int, float] = field(default_factory=dict)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_writing(self) -> bool:
        return self.computed >= len(self.prompt)

    @property
    def position(self) -> int:
        """How many tokens its slot holds."""
        return self.computed - self.dropped if self.computed > self.anchor else self.computed

    def reach(self, computed: int) -> None:
        self.computed = computed + self.dropped if computed == self.anchor else computed

    def exact(self, length: int) -> int:
        """How many of its first `length` tokens are cached as a fresh start would have them."""
        return min(length, self.anchor) if self.dropped else length

    def append(self, token: int) -> None:
        if self.tokens is self.prompt:
            self.tokens = self.tokens[:]
        self.tokens.append(token)


def scope_of(scope: str, adapter: str) -> str:
    return f"{scope} {adapter}"


def common_prefix(first: "array[int]", second: "array[int]", limit: int) -> int:
    length = min(len(first), len(second), limit)
    if length == 0 or first[0] != second[0]:
        return 0
    differs = np.frombuffer(first, np.intc, length) != np.frombuffer(second, np.intc, length)
    position = int(differs.argmax())
    return position if differs[position] else length
