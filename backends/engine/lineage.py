"""Which tokens of the cache are shared between slots, which a Runtime need not be able to say."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count, pairwise


class Lineage:
    """`lengths`, below, says how many tokens each slot holds now."""

    def __init__(self) -> None:
        # For each slot, its runs of tokens: where each starts, and a number that the run has in
        # every slot that shares it.
        self._runs: dict[int, list[tuple[int, int]]] = {}
        self._numbers = count()

    def branch(self, source: int, target: int, length: int) -> None:
        """`target` has the first `length` tokens of `source`, and from there its own."""
        shared = [run for run in self._runs.get(source, []) if run[0] < length]
        self._runs[target] = [*shared, (length, next(self._numbers))]

    def distinct(self, lengths: dict[int, int]) -> int:
        sizes: dict[int, int] = {}
        for slot, length in lengths.items():
            for number, start, end in self._spans(slot, length):
                sizes[number] = max(sizes.get(number, 0), end - start)
        return sum(sizes.values())

    def is_shared(self, slot: int, position: int, lengths: dict[int, int]) -> bool:
        """Whether another slot has any of this one's tokens from `position` on."""
        own = {number for number, _, end in self._spans(slot, lengths[slot]) if end > position}
        return any(
            number in own and end > position
            for other, length in lengths.items()
            if other != slot
            for number, _, end in self._spans(other, length)
        )

    def shared(self, lengths: dict[int, int]) -> dict[int, int]:
        """For each slot, how many of its first tokens another slot has too."""
        ends: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for slot, length in lengths.items():
            for number, _, end in self._spans(slot, length):
                ends[number].append((end, slot))
        shared = dict.fromkeys(lengths, 0)
        for holders in ends.values():
            if len(holders) > 1:
                second_longest = sorted(holders)[-2][0]
                for end, slot in holders:
                    shared[slot] = max(shared[slot], min(end, second_longest))
        return shared

    def _spans(self, slot: int, length: int) -> Iterator[tuple[int, int, int]]:
        for (start, number), (end, _) in pairwise([*self._runs[slot], (length, 0)]):
            if start < length:
                yield number, start, min(end, length)
