"""Keeps an owner with many replies from slowing one with few by more than a set factor.

On a CPU, a step takes longer for each reply in it. So between shared steps, the owners with few
replies get steps of their own, as many as bring their mean time for a token within the factor.
Where more replies cost little, as on a GPU, that is none.
"""

from collections import Counter
from collections.abc import Mapping

from backends.engine.runtime import Chunk
from backends.engine.sequence import Sequence

MOST_SLOWDOWN = 1.5
# An owner has many replies when it has more than this many times as many as another.
MANY = 4


class StreamShares:
    def __init__(self) -> None:
        self._crowd: set[Sequence] = set()
        # How long a step takes without the crowd, and how far the others are behind their pace.
        self._own_seconds = self._debt = 0.0

    def resting(self, running: list[Sequence]) -> set[Sequence]:
        """Those that sit the next step out."""
        writing = [each for each in running if each.is_writing and not each.background]
        counts = Counter(each.owner for each in writing)
        many = MANY * min(counts.values(), default=0)
        self._crowd = {each for each in writing if counts[each.owner] > many}
        if not self._crowd:
            self._own_seconds = self._debt = 0.0
        return self._crowd if self._debt > 0 else set()

    def reckon(self, ran: Mapping[Sequence, Chunk], seconds: float) -> None:
        if not self._crowd:
            return
        # A prompt makes a step slow whoever rests. Those of batches get only a few tokens in each.
        if any(c.start < len(s.prompt) and not s.background for s, c in ran.items()):
            self._debt = 0.0
            return
        if self._crowd.isdisjoint(ran):
            # The first shared step was charged in full, as nothing was known to compare it with.
            self._debt -= 0 if self._own_seconds else MOST_SLOWDOWN * seconds
            self._own_seconds = seconds
        self._debt = max(self._debt + seconds - MOST_SLOWDOWN * self._own_seconds, -seconds)
