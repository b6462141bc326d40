"""How many requests a model has taken on, and whose they are."""

import time
from collections import Counter


class Queue:
    def __init__(self, capacity: int) -> None:
        self.total = 0
        self.capacity = capacity
        self._held: Counter[str] = Counter()
        # When each owner's last request ended.
        self._left_at: dict[str, float] = {}

    def enter(self, owner: str) -> bool:
        """A full queue still takes an owner who has less than an equal share of it.

        Otherwise one key could shut all the others out. Twice the capacity is the very most.
        """
        owners = len(self._held) + (owner not in self._held)
        is_owed = self._held[owner] * owners < self.capacity
        if self.total >= self.capacity * (2 if is_owed else 1):
            return False
        self._held[owner] += 1
        self.total += 1
        return True

    def holds_other_than(self, owner: str) -> bool:
        return self.total > self._held[owner]

    def has_served_other_than(self, owner: str, seconds: float) -> bool:
        """Now, or within the last `seconds`."""
        since = time.monotonic() - seconds
        lately = (at > since for other, at in self._left_at.items() if other != owner)
        return self.holds_other_than(owner) or any(lately)

    def leave(self, owner: str) -> None:
        self._left_at[owner] = time.monotonic()
        self.total -= 1
        self._held[owner] -= 1
        if not self._held[owner]:
            del self._held[owner]
