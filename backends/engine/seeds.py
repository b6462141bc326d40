"""Makes a seed, or a temperature of 0, give the same tokens again under any load.

The random numbers repeat by themselves. The logits do not: their rounding depends on the
batch and on where the cache put each token, and a quantised model magnifies that enough
to change a close draw every few dozen tokens. So the first outcome is kept, and settles
those draws when the request comes again.
"""

import hashlib
from array import array
from collections.abc import Iterator
from dataclasses import replace

from backends.base import Generate

REMEMBERED_CHOICES = 4096


class SeedMemory:
    def __init__(self) -> None:
        # The least recently used comes first.
        self._draws: dict[tuple[bytes, int], array[int]] = {}

    def records(self, request: Generate) -> "Iterator[array[int] | None]":
        """For each choice, the tokens drawn so far, for it to follow and to extend."""
        if request.sampling.seed is None and request.sampling.temperature > 0:
            yield from [None] * (len(request.prompts) * request.n)
            return
        # What only cuts or reports a reply has no bearing on its tokens.
        essence = replace(
            request,
            prompts=[],
            n=1,
            max_tokens=None,
            stop=[],
            logprobs=None,
            stream=True,
            owner="",
            prediction=[],
            background=False,
        )
        settings = hashlib.sha256(repr(essence).encode()).digest()
        for prompt in request.prompts:
            digest = hashlib.sha256(settings + array("i", prompt).tobytes()).digest()
            yield from (self._record((digest, sample)) for sample in range(request.n))

    def _record(self, key: tuple[bytes, int]) -> "array[int]":
        draws = self._draws[key] = self._draws.pop(key, array("i"))
        if len(self._draws) > REMEMBERED_CHOICES:
            del self._draws[next(iter(self._draws))]
        return draws
