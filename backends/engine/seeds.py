"""Makes a seed give the same tokens again, whatever else the server is doing.

The random numbers repeat by themselves. The logits do not: their rounding depends on the
batch and on where the cache put each token, and a quantised model magnifies that enough
to change a close draw every few dozen tokens. So the first outcome is kept, and settles
those draws when the request comes again.
"""

import hashlib
from array import array
from dataclasses import replace

from backends.base import Generate

REMEMBERED_CHOICES = 4096


class SeedMemory:
    def __init__(self) -> None:
        # The least recently used comes first.
        self._draws: dict[bytes, array[int]] = {}

    def draws(self, request: Generate, prompt: "array[int]", sample: int) -> "array[int] | None":
        """The tokens drawn so far for this choice, for the caller to follow and to extend."""
        if request.sampling.seed is None:
            return None
        # What only cuts or reports a reply has no bearing on its tokens.
        essence = replace(
            request, prompts=[], n=1, max_tokens=None, stop=[], logprobs=None, stream=True
        )
        key = hashlib.sha256(repr((essence, sample)).encode() + prompt.tobytes()).digest()
        draws = self._draws[key] = self._draws.pop(key, array("i"))
        if len(self._draws) > REMEMBERED_CHOICES:
            del self._draws[next(iter(self._draws))]
        return draws
