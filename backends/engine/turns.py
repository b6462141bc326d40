"""Whose turn it is: among owners for a place, and among adapters for a pass."""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import count

from backends.engine.sequence import Sequence

# Changing adapters costs about as much as a step.
STEPS_PER_ADAPTER = 8


class Turns:
    """The sequences that wait, in a queue for each owner."""

    def __init__(self) -> None:
        # Ordered sets: any member can be cancelled without a search.
        self._queues: dict[str, OrderedDict[Sequence, None]] = {}
        self._served_at: dict[str, int] = {}
        self._clock = count(1)

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def is_owed_a_place(self, running: list[Sequence]) -> bool:
        """Whether an owner waits who would still not run more than another, given one of theirs."""
        places = Counter(each.owner for each in running if not each.background)
        most = max(places.values(), default=0)
        return any(places[owner] + 2 <= most for owner in self._queues)

    def has_one_with_fewer(self, owner: str, running: list[Sequence]) -> bool:
        places = Counter(each.owner for each in running)
        return any(places[other] < places[owner] for other in self._queues)

    def add(self, sequence: Sequence, *, first: bool = False) -> None:
        queue = self._queues.setdefault(sequence.owner, OrderedDict())
        queue[sequence] = None
        queue.move_to_end(sequence, last=not first)

    def remove(self, sequence: Sequence, *, served: bool = False) -> None:
        del self._queues[sequence.owner][sequence]
        if not self._queues[sequence.owner]:
            del self._queues[sequence.owner]
        if served:
            self._served_at[sequence.owner] = next(self._clock)

    def in_order(self, running: list[Sequence]) -> Iterator[Sequence]:
        """The owner with the fewest running goes next, and of those the one served longest ago.

        The caller may start each sequence that it is given, or pass it over.
        """
        if not self._queues:
            return
        places = Counter(sequence.owner for sequence in running)
        queues = {owner: iter(list(queue)) for owner, queue in self._queues.items()}
        while queues:
            owner = min(queues, key=lambda each: (places[each], self._served_at.get(each, 0)))
            if (sequence := next(queues[owner], None)) is None:
                del queues[owner]
            else:
                yield sequence
                places[owner] += sequence.slot >= 0


class AdapterTurns:
    """For a runtime that takes one adapter a pass. The base model counts as one."""

    def __init__(self) -> None:
        # The one whose turn it is comes first.
        self._order: list[str] = []
        self._steps = 0

    def current(self, running: list[Sequence]) -> str:
        wanted = dict.fromkeys(sequence.adapter for sequence in running)
        before = self._order[:1]
        order = [each for each in dict.fromkeys([*self._order, *wanted]) if each in wanted]
        if order[:1] == before and self._steps >= STEPS_PER_ADAPTER:
            order.append(order.pop(0))
        self._order = order
        self._steps = self._steps + 1 if order[:1] == before else 1
        return order[0]
