"""Keeps one owner's slow grammars from slowing other owners' replies.

Grammars are followed inside the step loop. So while others have work, an owner's grammars get half
as much time as the rest of a step takes, and its sequences sit steps out to keep to that.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from backends.engine.sequence import Sequence

if TYPE_CHECKING:
    from backends.engine.grammar import Guide

SHARE = 0.5


class GrammarShares:
    def __init__(self) -> None:
        # Each guide, and its time at the last reckoning.
        self._guides: dict[Sequence, tuple[Guide, float]] = {}
        # For each owner, seconds that it may use in the next step. A debt is negative.
        self._credit: dict[str, float] = {}

    def add(self, sequence: Sequence, guide: "Guide") -> None:
        self._guides[sequence] = guide, 0.0

    def remove(self, sequence: Sequence) -> None:
        self._guides.pop(sequence, None)

    def resting(self, sequences: Collection[Sequence]) -> set[Sequence]:
        """Those that sit the next step out."""
        if not self._guides or len({each.owner for each in sequences}) < 2:
            self._credit.clear()
            return set()
        credit, resting = defaultdict(float, self._credit), set()
        for sequence in sorted(self._guides, key=lambda each: len(each.tokens) - len(each.prompt)):
            if credit[sequence.owner] < 0:
                resting.add(sequence)
            credit[sequence.owner] -= self._guides[sequence][0].last_seconds
        return resting

    def reckon(self, ran: Iterable[Sequence], step_seconds: float) -> None:
        if not self._guides:
            return
        spent = defaultdict[str, float](float)
        for sequence in self._guides.keys() & ran:
            guide, before = self._guides[sequence]
            spent[sequence.owner] += guide.seconds - before
            self._guides[sequence] = guide, guide.seconds
        earned = SHARE * max(0.0, step_seconds - sum(spent.values()))
        # Credit that was not used is not saved up, or it would buy a long stall.
        self._credit = {
            owner: min(earned, self._credit.get(owner, 0.0) - spent[owner] + earned)
            for owner in {each.owner for each in self._guides}
        }
