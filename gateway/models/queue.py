"""How many requests a model has taken on, and whose they are."""

from collections import Counter


class Queue:
    def __init__(self, capacity: int) -> None:
        self.total = 0
        self.capacity = capacity
        self._held: Counter[str] = Counter()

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

    def leave(self, owner: str) -> None:
        self.total -= 1
        self._held[owner] -= 1
        if not self._held[owner]:
            del self._held[owner]
