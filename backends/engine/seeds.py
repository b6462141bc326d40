"""Makes a seed, or a temperature of 0, give the same tokens again under any load.

The random numbers repeat by themselves. The logits do not: their rounding depends on the
batch and on where the cache put each token, and a quantised model magnifies that enough
to change a close draw every few dozen tokens. So the first outcome is kept, and settles
those draws when the request comes again.
"""

import hashlib
from array import array
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache

from backends.base import Generate

# Each owner has a memory of its own, so that a busy one pushes out nobody else's draws.
REMEMBERED_CHOICES = 4096
REMEMBERED_OWNERS = 1024


def _new_memory(owner: str) -> "Callable[[bytes, int], array[int]]":
    """It gives the same array for the same request and sample, which starts out empty."""
    return lru_cache(REMEMBERED_CHOICES)(lambda digest, sample: array("i"))


class SeedMemory:
    def __init__(self) -> None:
        self._memory_of = lru_cache(REMEMBERED_OWNERS)(_new_memory)

    def records(self, request: Generate) -> "Iterator[array[int] | None]":
        """For each choice, the tokens drawn so far, for it to follow and to extend."""
        is_random = request.sampling.seed is None and request.sampling.temperature > 0
        if is_random or not request.remember_draws:
            yield from [None] * (len(request.prompts) * request.n)
            return
        draws = self._memory_of(request.owner)
        # What only cuts or reports a reply has no bearing on its tokens.
        essence = replace(
            request,
            prompts=[],
            images=[],
            n=1,
            # It also decides where a thought is closed.
            max_tokens=request.max_tokens if request.thinking else None,
            stop=[],
            logprobs=None,
            stream=True,
            prediction=[],
            background=False,
        )
        settings = hashlib.sha256(repr(essence).encode()).digest()
        for prompt in request.prompts:
            digest = hashlib.sha256(settings + array("i", prompt).tobytes()).digest()
            yield from (draws(digest, at) for at in range(request.n))
