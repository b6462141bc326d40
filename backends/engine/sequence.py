"""A run of tokens and how far the model has got through it."""

from array import array
from dataclasses import dataclass

import numpy as np


@dataclass(eq=False)
class Sequence:
    # The samples of one prompt share this array until each gains its first token.
    tokens: "array[int]"
    prompt_length: int
    # The first position whose logits are still needed. The cache cannot stand in for those.
    next_row: int
    # Compute the prompt's last token in a later step than the rest, as a fork would.
    pauses: bool = False
    slot: int = -1
    computed: int = 0
    # The tokens that the cache supplied when the sequence last started.
    reused: int = 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    def append(self, token: int) -> None:
        if len(self.tokens) == self.prompt_length:
            self.tokens = self.tokens[:]
        self.tokens.append(token)


def common_prefix(first: "array[int]", second: "array[int]", limit: int) -> int:
    length = min(len(first), len(second), limit)
    if length == 0 or first[0] != second[0]:
        return 0
    differs = np.frombuffer(first, np.intc, length) != np.frombuffer(second, np.intc, length)
    position = int(differs.argmax())
    return position if differs[position] else length
