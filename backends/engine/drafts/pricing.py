"""Decides how many drafts are worth checking, from what steps have cost on this machine.

A step of `load` tokens takes `load` units of time, and each draft adds its price. So the more
streams there are, the surer a draft has to be.
"""

from itertools import accumulate

_RATE = 0.2
# A gain below this is within the error of the estimates.
_WORTHWHILE = 1.04
# The time of a plain step drifts with the context, so one is taken at least this often.
_LONGEST_RUN = 32
# A price that one slow step has put too high would otherwise never be tried again.
_FORGETTING = 0.002


class Pricing:
    def __init__(self, *, redoes: bool = False) -> None:
        self._redoes = redoes
        self._plain_seconds: dict[int, float] = {}
        # By the size of the load, the size of the draft, and whether a model drafted.
        self._prices: dict[tuple[int, int, bool], float] = {}
        self._run = 0

    def choose(self, load: int, chances: list[float], *, uses_model: bool) -> float | None:
        """The least chance that a draft needs, or None if none is worth it."""
        if load not in self._plain_seconds or self._run >= _LONGEST_RUN:
            return None
        best, least, price = _WORTHWHILE, None, self._price(load.bit_length(), 0, uses_model)
        ordered = sorted(chances, reverse=True)
        for count, gain in enumerate(accumulate(ordered), 1):
            price = self._prices.get(_kind(load, count, uses_model), price)
            redone = (1 - ordered[count - 1]) * (1 + gain) if self._redoes else 0
            if (speed := (load + gain) / (load + price * (count + redone))) > best:
                best, least = speed, ordered[count - 1]
        return least

    def learn(self, load: int, drafts: int, seconds: float, *, uses_model: bool) -> None:
        plain = self._plain_seconds.setdefault(load, seconds)
        self._run = self._run + 1 if drafts else 0
        if drafts:
            kind = _kind(load, drafts, uses_model)
            price = min(max((seconds / plain - 1) * load / drafts, 0.01), 1.5)
            known = self._price(*kind)
            self._prices[kind] = known + (_RATE if kind in self._prices else 0.5) * (price - known)
            return
        # Noise only ever makes a step slower, so a quicker one is believed sooner.
        rate = _RATE if seconds > plain else 0.5
        self._plain_seconds[load] = plain + rate * (min(seconds, 1.5 * plain) - plain)
        for (size, length, by_model), price in self._prices.items():
            if (excess := price - self._price(size, length - 1, by_model)) > 0:
                self._prices[size, length, by_model] -= _FORGETTING * excess

    def _price(self, size: int, length: int, uses_model: bool) -> float:
        """Where it has not been measured, that of a shorter draft."""
        for shorter in range(length, 0, -1):
            if price := self._prices.get((size, shorter, uses_model)):
                return price
        # On a CPU, the first token of a step costs as much as the next three.
        load = 1 << size >> 1
        return load / (load + 2) + 0.1 * uses_model


def _kind(load: int, drafts: int, uses_model: bool) -> tuple[int, int, bool]:
    """Kernels work in tiles, so among short drafts one more token can make a pass cheaper."""
    return load.bit_length(), min(drafts, 12 + drafts.bit_length()), uses_model
