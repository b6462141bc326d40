"""How much was used in the last minute."""

import time
from collections import deque
from collections.abc import Iterable

MINUTE = 60.0
# Uses that are closer together than this are kept as one, which bounds the memory.
_GRAIN_SECONDS = 0.1


class Window:
    def __init__(self, uses: Iterable[tuple[float, int]] = ()) -> None:
        """`uses` has how many seconds ago each was, and its amount, the oldest first."""
        leaves = time.monotonic() + MINUTE
        # When each use leaves the window, and its amount.
        self._uses: deque[tuple[float, int]] = deque(
            (leaves - ago, amount) for ago, amount in uses if amount
        )
        self._used = sum(amount for _, amount in self._uses)

    @property
    def used(self) -> int:
        self._forget(time.monotonic())
        return self._used

    @property
    def total(self) -> int:
        """As of the last look, which another thread may read."""
        return self._used

    def add(self, amount: int) -> None:
        if amount <= 0:
            return
        self._forget(now := time.monotonic())
        self._used += amount
        if self._uses and now + MINUTE - self._uses[-1][0] < _GRAIN_SECONDS:
            self._uses[-1] = (self._uses[-1][0], self._uses[-1][1] + amount)
        else:
            self._uses.append((now + MINUTE, amount))

    def seconds_until(self, level: int) -> float:
        """How long until no more than `level` is in the window."""
        self._forget(now := time.monotonic())
        if level <= 0:
            return self._uses[-1][0] - now if self._uses else 0.0
        excess, until = self._used - level, now
        for leaves, amount in self._uses:
            if excess <= 0:
                break
            excess, until = excess - amount, leaves
        return until - now

    def _forget(self, now: float) -> None:
        while self._uses and self._uses[0][0] <= now:
            self._used -= self._uses.popleft()[1]
