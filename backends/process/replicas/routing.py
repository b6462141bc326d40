"""Which replica a request goes to."""

from collections.abc import Mapping
from itertools import count

from cachetools import LRUCache

from backends.audio import Speak, Transcribe
from backends.base import Embed, Generate, Score

BLOCK_TOKENS = 16
# A shorter prefix, such as a chat template's own, costs less to compute than to queue for.
_LEAST_BLOCKS = 3
_REMEMBERED_BLOCKS = 2**14
# "Much busier" is this many times the idlest one's jobs, and this many more.
_BUSIER_BY, _SLACK = 1.5, 4

Work = Generate | Score | Embed | Transcribe | Speak


class Router:
    """It remembers what it has sent where, so that replicas need not report their caches."""

    def __init__(self, replicas: int, *, by_prefix: bool) -> None:
        self._by_prefix = by_prefix
        # For each replica, the hashes of the prefixes that it was sent.
        self._sent = [LRUCache[int, None](_REMEMBERED_BLOCKS) for _ in range(replicas)]
        self._clock, self._chosen_at = count(1), [0] * replicas

    def choose(self, request: Work, loads: Mapping[int, int]) -> int:
        """`loads` has the jobs of each replica that is ready."""
        if self._by_prefix:
            prefixes = _prefixes(request)
            most = min(loads.values()) * _BUSIER_BY + _SLACK
            chosen = min(
                (at for at, load in loads.items() if load <= most),
                key=lambda at: (-self._held(at, prefixes), loads[at], self._chosen_at[at]),
            )
            # Backwards, so that a prompt is forgotten from its end.
            self._sent[chosen].update(dict.fromkeys(reversed(prefixes)))
        else:
            chosen = min(loads, key=self._chosen_at.__getitem__)
        self._chosen_at[chosen] = next(self._clock)
        return chosen

    def forget(self, replica: int) -> None:
        self._sent[replica].clear()

    def _held(self, replica: int, prefixes: list[int]) -> int:
        sent = self._sent[replica]
        blocks = next((at for at, each in enumerate(prefixes) if each not in sent), len(prefixes))
        return blocks if blocks >= _LEAST_BLOCKS else 0


def _prefixes(request: Work) -> list[int]:
    """A hash for each whole block of its first prompt, with all that comes before it."""
    if not isinstance(request, Generate | Score):
        return []
    tokens = request.prompts[0] if isinstance(request, Generate) else request.inputs[0]
    hashes = [hash((request.scope, request.adapter and request.adapter.key))]
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        hashes.append(hash((hashes[-1], *tokens[end - BLOCK_TOKENS : end])))
    return hashes[1:]
