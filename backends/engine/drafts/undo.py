"""Takes wrong drafts back out of the cache."""

from backends.engine.prefix_cache import PrefixCache
from backends.engine.runtime import Runtime
from backends.engine.sequence import Sequence


class Undo:
    """For one pass.

    A recurrent state cannot drop its last tokens. So a spare slot is forked from it before the
    pass, which copies nothing. If a draft is wrong, the sequence goes back to that fork, and the
    tokens that were right are computed again with the next step's.
    """

    def __init__(self, runtime: Runtime, cache: PrefixCache) -> None:
        self._runtime = runtime
        self._cache = cache
        # The spare slot, the tokens that it holds, and the count of computed ones.
        self._forks: dict[Sequence, tuple[int, int, int]] = {}

    def prepare(self, drafts: dict[Sequence, list[int]], running: list[Sequence]) -> None:
        """Drops the drafts for which there is no spare slot."""
        if self._runtime.rewinds or not drafts:
            return
        if not self._cache.free:
            self._cache.evict(running)
        for sequence in list(drafts):
            if self._cache.free:
                spare = self._cache.free.pop()
                self._forks[sequence] = spare, sequence.position, sequence.computed
                self._runtime.fork(sequence.slot, spare, sequence.position)
            else:
                del drafts[sequence]

    def take_back(self, sequence: Sequence) -> None:
        if sequence not in self._forks:
            self._runtime.truncate(sequence.slot, sequence.position)
            return
        spare, length, sequence.computed = self._forks[sequence]
        self._runtime.truncate(sequence.slot, 0)
        self._runtime.fork(spare, sequence.slot, length)

    def close(self) -> None:
        for spare, _, _ in self._forks.values():
            self._cache.release(spare)
