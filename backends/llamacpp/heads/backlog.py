"""The tokens of a slot that a draft head has yet to read, with the model's hidden states."""

from dataclasses import dataclass

import numpy as np

from backends.engine.sampler import Floats


@dataclass(frozen=True)
class Backlog:
    start: int
    tokens: list[int]
    # The state from before each token, and then the one after the last.
    states: Floats

    @classmethod
    def blank(cls, start: int, width: int) -> "Backlog":
        """Where the state is not known, as after a fork. The head then misreads one token."""
        return cls(start, [], np.zeros((1, width), np.float32))

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def followed_by(self, tokens: list[int], states: Floats) -> "Backlog":
        return Backlog(self.start, self.tokens + tokens, np.concatenate([self.states, states]))

    def up_to(self, end: int) -> "Backlog":
        if (count := end - self.start) < 0:
            return Backlog.blank(end, self.states.shape[1])
        return Backlog(self.start, self.tokens[:count], self.states[: count + 1])

    def emptied(self) -> "Backlog":
        return Backlog(self.end, [], self.states[-1:].copy())
