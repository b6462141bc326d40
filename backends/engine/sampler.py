"""Draws a token from one row of logits, exactly and without sorting the vocabulary."""

import math
from collections.abc import Callable, MutableSequence, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from backends.base import Sampling
from backends.engine.runtime import Floats
from backends.errors import BackendError

# Below this, dividing by the temperature can overflow, and the draw is the argmax anyway.
_GREEDY_TEMPERATURE = 1e-5
_BLOCK = 256
# Weights relative to the best token's. The first floors nearly always catch enough.
_FLOORS = (1e-2, 1e-3, 1e-4, 1e-6, 1e-9, 1e-15)
# What OpenAI reports for an impossible token; JSON has no infinity.
LOWEST_LOGPROB = -9999.0


class Sampler:
    """One choice's sampler: penalties and bias, then temperature, top_k, top_p and min_p."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        sample_index: int = 0,
        draws: MutableSequence[int] | None = None,
    ) -> None:
        """`draws` is this seed's record, if it has one: see `backends.engine.seeds`."""
        self._sampling = sampling
        self._draws = draws
        self._count = 0
        seed = None if sampling.seed is None else [sampling.seed % 2**64, sample_index]
        self._random = np.random.default_rng(seed)
        self._generated: set[int] = set()
        self._repeated = np.unique(prompt) if sampling.repetition_penalty != 1 else None
        self._offsets: Floats | None = None

    def sample(self, logits: Floats) -> int:
        scores = self._adjust(logits)
        best = int(scores.argmax())
        _check_finite(scores[best])
        if self._sampling.temperature < _GREEDY_TEMPERATURE:
            token = best
        else:
            token = self._choose(scores, best)
        if self._draws is not None:
            if self._count == len(self._draws):
                self._draws.append(token)
            token = self._draws[self._count]
        self._count += 1
        self._remember(token)
        return token

    def _adjust(self, logits: Floats) -> Floats:
        sampling = self._sampling
        if self._repeated is not None:
            logits = logits.copy()
            seen, penalty = logits[self._repeated], sampling.repetition_penalty
            logits[self._repeated] = np.where(seen > 0, seen / penalty, seen * penalty)
        adds = sampling.logit_bias or sampling.presence_penalty or sampling.frequency_penalty
        if self._offsets is None and adds:
            self._offsets = np.zeros_like(logits)
            self._offsets[list(sampling.logit_bias)] = list(sampling.logit_bias.values())
        return logits if self._offsets is None else logits + self._offsets

    def _remember(self, token: int) -> None:
        is_new = token not in self._generated
        self._generated.add(token)
        if self._offsets is not None:
            sampling = self._sampling
            self._offsets[token] -= sampling.frequency_penalty + is_new * sampling.presence_penalty
        if self._repeated is not None and is_new:
            self._repeated = np.append(self._repeated, token)

    def _choose(self, scores: Floats, best: int) -> int:
        sampling = self._sampling
        weights = scores - scores[best]
        if sampling.temperature != 1:
            weights *= 1 / sampling.temperature
        np.exp(weights, out=weights)
        if sampling.top_k <= 0:
            # A draw from all tokens nearly always passes the filters, and is then a draw from
            # the filtered ones. Checking one token costs far less than finding the cutoff.
            token, total = self._draw(weights)
            if token == best or _passes(weights, weights[token], total, sampling):
                return token
        return self._draw(filtered(weights, sampling))[0]

    def _draw(self, weights: Floats) -> tuple[int, float]:
        """A token and the total weight. Picking a block first needs few random numbers."""
        totals = np.add.reduceat(weights, _block_starts(len(weights)))
        start = self._race(totals, len(totals)) * _BLOCK
        return start + self._race(weights[start : start + _BLOCK], _BLOCK), sum(totals.tolist())

    def _race(self, weights: Floats, lanes: int) -> int:
        # The largest weight over exponential noise wins in proportion to its weight. Unlike
        # a walk along the cumulative sum, a seed's winner survives small changes in rounding.
        noise = self._random.standard_exponential(lanes)[: len(weights)]
        return int((weights / (noise + 1e-300)).argmax())


@cache
def _block_starts(size: int) -> NDArray[np.intp]:
    return np.arange(0, size, _BLOCK)


def _passes(weights: Floats, weight: np.float32, total: float, sampling: Sampling) -> bool:
    if weight < sampling.min_p:
        return False
    return bool(sampling.top_p == 1 or weights[weights > weight].sum() < sampling.top_p * total)


def filtered(weights: Floats, sampling: Sampling) -> Floats:
    """Zeroes, in place, what the filters drop. The best weight is 1; ties at a cutoff all stay."""
    if 0 < sampling.top_k < len(weights):
        head = _sorted_head(weights, lambda head: len(head) >= sampling.top_k)
        weights *= weights >= head[: sampling.top_k][-1]
    if sampling.top_p < 1:
        mass = sampling.top_p * weights.sum()
        head = _sorted_head(weights, lambda head: head.sum() >= mass)
        last = np.searchsorted(head.cumsum(dtype=np.float64), mass)
        weights *= weights >= head[min(last, len(head) - 1)]
    if sampling.min_p > 0:
        weights *= weights >= sampling.min_p
    return weights


def _sorted_head(weights: Floats, is_enough: Callable[[Floats], bool | np.bool_]) -> Floats:
    """The heaviest weights, descending: as few as the floors allow that are still enough."""
    for floor in _FLOORS:
        if is_enough(head := weights[weights >= floor]):
            return np.sort(head)[::-1]
    return np.sort(weights[weights > 0])[::-1]


def log_probabilities(logits: Floats) -> Floats:
    best = logits.max()
    _check_finite(best)
    shifted = logits - best
    return np.asarray(np.maximum(shifted - np.log(np.exp(shifted).sum()), LOWEST_LOGPROB))


def most_likely(logprobs: Floats, count: int) -> NDArray[np.intp]:
    count = min(count, len(logprobs))
    if count == 0:
        return np.empty(0, np.intp)
    top = np.argpartition(logprobs, -count)[-count:]
    return top[np.lexsort((top, -logprobs[top]))]


def _check_finite(best: np.float32) -> None:
    if not math.isfinite(best):
        raise BackendError("the model gave logits that are not numbers; its file may be damaged")
