"""Draws a token from one row of logits, exactly and without sorting the vocabulary."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from random import random as uniform

import numpy as np
from numpy.typing import NDArray

from backends.base import Sampling

Floats = NDArray[np.float32]
# Compiled code that a runtime may offer. From the scores' address and count, the best token,
# temperature, top_p, min_p and a number in [0, 1), it draws from all tokens, and gives the token
# if it passes the filters, or else -1.
QuickDraw = Callable[[int, int, int, float, float, float, float], int]

# Below this, dividing by the temperature can overflow, and the draw is the argmax anyway.
_GREEDY_TEMPERATURE = 1e-5
_BLOCK = 256
_QUICK_TRIES = 3
# Weights relative to the best token's. The first floors nearly always catch enough.
_FLOORS = (1e-2, 1e-3, 1e-4, 1e-6, 1e-9, 1e-15)
# What OpenAI reports for an impossible token; JSON has no infinity.
LOWEST_LOGPROB = -9999.0
_UNSEEDED = np.random.default_rng()


class Sampler:
    """One choice's sampler: penalties and bias, then temperature, top_k, top_p and min_p."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], sample_index: int = 0) -> None:
        self.sampling = sampling
        self.is_greedy = sampling.temperature < _GREEDY_TEMPERATURE
        # What is added to each token's logit, and the tokens that the repetition penalty hits.
        self.offsets = dict(sampling.logit_bias)
        self.repeated = np.unique(np.array(prompt if sampling.repetition_penalty != 1 else [], int))
        self._sample_index = sample_index
        self._generated: set[int] = set()
        self._count = 0

    def random(self) -> np.random.Generator:
        """With a seed, each position has numbers of its own, however earlier ones were settled."""
        if self.sampling.seed is None:
            return _UNSEEDED
        return np.random.default_rng([self.sampling.seed % 2**64, self._sample_index, self._count])

    def sample(
        self, logits: Floats, mask: bytes | None = None, quick: QuickDraw | None = None
    ) -> int | None:
        """None if the logits are not numbers."""
        scores = self._adjust(logits)
        if mask is not None:
            allowed = np.unpackbits(
                np.frombuffer(mask, np.uint8), count=len(scores), bitorder="little"
            )
            scores = np.where(allowed.view(bool), scores, np.float32(-np.inf))
        best = int(scores.argmax())
        if not math.isfinite(scores[best]):
            return None
        if self.is_greedy:
            return best
        if quick and self.sampling.seed is None and self.sampling.top_k <= 0:
            filters = self.sampling.temperature, self.sampling.top_p, self.sampling.min_p
            for _ in range(_QUICK_TRIES):
                if (
                    token := quick(scores.ctypes.data, len(scores), best, *filters, uniform())
                ) >= 0:
                    return token
        return self._choose(scores, best)

    def remember(self, token: int) -> None:
        """Note the reply's next token, sampled or not."""
        sampling, is_new = self.sampling, token not in self._generated
        self._generated.add(token)
        self._count += 1
        if penalty := sampling.frequency_penalty + is_new * sampling.presence_penalty:
            self.offsets[token] = self.offsets.get(token, 0.0) - penalty
        if is_new and sampling.repetition_penalty != 1:
            self.repeated = np.union1d(self.repeated, [token])

    def _adjust(self, logits: Floats) -> Floats:
        if not self.offsets and not len(self.repeated):
            return logits
        scores = logits.copy()
        seen, penalty = scores[self.repeated], self.sampling.repetition_penalty
        scores[self.repeated] = np.where(seen > 0, seen / penalty, seen * penalty)
        scores[list(self.offsets)] += list(self.offsets.values())
        return scores

    def _choose(self, scores: Floats, best: int) -> int:
        sampling, random = self.sampling, self.random()
        weights = scores - scores[best]
        if sampling.temperature != 1:
            weights *= 1 / sampling.temperature
        np.exp(weights, out=weights)
        if sampling.top_k <= 0:
            # A draw from all tokens nearly always passes the filters, and is then a draw from
            # the filtered ones. Checking one token costs far less than finding the cutoff.
            token, total = _draw(weights, random)
            if token == best or _passes(weights, weights[token], total, sampling):
                return token
        return _draw(filtered(weights, sampling), random)[0]


def _draw(weights: Floats, random: np.random.Generator) -> tuple[int, float]:
    """A token and the total weight. Picking a block first needs few random numbers."""
    totals = np.add.reduceat(weights, _block_starts(len(weights)))
    noise = random.standard_exponential(len(totals) + _BLOCK) + 1e-300
    # The largest weight over exponential noise wins in proportion to its weight. Unlike a
    # walk along the cumulative sum, a seed's winner survives small changes in rounding.
    start = int((totals / noise[_BLOCK:]).argmax()) * _BLOCK
    block = weights[start : start + _BLOCK]
    return start + int((block / noise[: len(block)]).argmax()), sum(totals.tolist())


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
    shifted = logits - logits.max()
    return np.asarray(np.maximum(shifted - np.log(np.exp(shifted).sum()), LOWEST_LOGPROB))


def most_likely(logprobs: Floats, count: int) -> NDArray[np.intp]:
    count = min(count, len(logprobs))
    if count == 0:
        return np.empty(0, np.intp)
    top = np.argpartition(logprobs, -count)[-count:]
    return top[np.lexsort((top, -logprobs[top]))]
