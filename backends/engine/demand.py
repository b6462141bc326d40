"""What each cached sequence is worth: the tokens that it has saved, or would have, of late."""

from typing import NamedTuple

_MOST_USES = 16


class Use(NamedTuple):
    # A request had this many of the slot's first tokens.
    length: int
    at: int


class Demand:
    """Time is counted in the tokens that pass through the cache, so a quiet hour costs nothing."""

    def __init__(self, half_life: int) -> None:
        self._half_life = half_life
        self._now = 0
        self._uses: dict[int, list[Use]] = {}

    def branch(self, source: int, target: int, length: int) -> None:
        """The start that `target` takes from `source` brings its history along."""
        self._uses[target] = [Use(min(n, length), at) for n, at in self._uses.get(source, [])]

    def pass_time(self, tokens: int) -> None:
        self._now += tokens

    def count(self, slot: int, length: int) -> None:
        self._uses[slot] = [*self._uses[slot][1 - _MOST_USES :], Use(length, self._now)]

    def worth(self, slot: int, shared: int) -> tuple[float, int]:
        """Its first `shared` tokens would stay in other slots. The last use breaks a tie."""
        uses = self._uses[slot]
        tokens = sum(
            (length - shared) * 0.5 ** ((self._now - at) / self._half_life)
            for length, at in uses
            if length > shared
        )
        return tokens, uses[-1].at if uses else 0
