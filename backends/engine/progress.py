"""One job's running totals, and what it has yet to report."""

import time
from typing import get_args

from backends.base import CacheTier, Delta, Event, Usage
from backends.errors import BackendError


class Progress:
    def __init__(self, job: int, arrived: float) -> None:
        self.job = job
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self._tier: CacheTier = "live"
        self.completion_tokens = 0
        self.dropped_tokens = 0
        self.accepted_tokens = 0
        self.rejected_tokens = 0
        self.passes = 0
        self.deltas: list[Delta] = []
        self.reported_at = arrived
        self._arrived = arrived
        self._started: float | None = None
        self._first_token: float | None = None

    @property
    def has_started(self) -> bool:
        return self._started is not None

    def start(self) -> None:
        self._started = self._started or time.monotonic()

    def count_cached(self, tokens: int, tier: CacheTier) -> None:
        self.cached_tokens += tokens
        self._tier = max(self._tier, tier, key=get_args(CacheTier).index)

    def count_token(self) -> None:
        self.completion_tokens += 1
        self._first_token = self._first_token or time.monotonic()

    def report(self, *, done: bool = False, error: BackendError | None = None) -> Event:
        now = self.reported_at = time.monotonic()
        started, first_token = self._started or now, self._first_token or now
        usage = Usage(
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            completion_tokens=self.completion_tokens,
            dropped_tokens=self.dropped_tokens,
            accepted_tokens=self.accepted_tokens,
            rejected_tokens=self.rejected_tokens,
            passes=self.passes,
            queue_seconds=started - self._arrived,
            prompt_seconds=first_token - started,
            generation_seconds=now - first_token,
            cache_tier=self._tier,
        )
        deltas, self.deltas = self.deltas, []
        if error is None:
            return Event(self.job, done, None, usage, deltas)
        return Event(self.job, done, str(error), usage, deltas, fault=error.fault)
