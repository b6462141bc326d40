"""Tells which stretches of a decision's tree can no longer matter.

Each token can only make a path less likely. So what has been read of a path bounds its logprob,
and a path whose bound is far below a rival's need not be read on.
"""

import math

import numpy as np

from backends.base import Ask, Score, Stretch


class Rivals:
    def __init__(self, request: Score) -> None:
        self._ranges = request.rivals
        self._margin = math.log(request.cutoff) if request.cutoff else -math.inf
        self._bounds = np.zeros(max((end for _, end in self._ranges), default=0))
        self._is_close = np.ones(len(self._bounds), bool)

    def learn(self, ask: Ask, logprob: float) -> None:
        if ask.paths:
            self._bounds[list(ask.paths)] += logprob

    def compare(self) -> None:
        for start, end in self._ranges:
            bounds = self._bounds[start:end]
            self._is_close[start:end] = bounds >= bounds.max() + self._margin

    def matters(self, stretch: Stretch) -> bool:
        """As of the last `compare`. The best may yet fall, so a no is not final."""
        return not stretch.asks or any(
            not ask.paths or self._is_close[list(ask.paths)].any() for ask in stretch.asks
        )
