"""All that is known of one request, from its arrival until its observers have seen it."""

import os
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from backends.base import Task, Usage
from gateway.accounts.ledger import Entry
from gateway.accounts.limits import Account
from gateway.inference.misses.explanation import Precedent, explain
from schemas.common import CacheReport, Timings

# nginx's status for a client that went before any reply.
HUNG_UP = 499
Outcome = Literal["ok", "cancelled", "failed"]


def milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 2)


@dataclass(slots=True)
class Work:
    """What a model did for a request."""

    task: Task
    request: Any
    usage: Usage = field(default_factory=Usage)
    reasoning_tokens: int = 0
    outcome: Outcome = "ok"
    is_estimated: bool = False
    # From the request's arrival to the engine's having it.
    lead_seconds: float = 0.0
    finish_reasons: dict[int, str] = field(default_factory=dict)
    precedent: Precedent | None = None

    @property
    def cache(self) -> CacheReport:
        return explain(self.usage, self.precedent)

    @property
    def first_token_seconds(self) -> float | None:
        if not self.usage.completion_tokens:
            return None
        return self.lead_seconds + self.usage.queue_seconds + self.usage.prompt_seconds

    @property
    def seconds_per_token(self) -> float | None:
        later_tokens = self.usage.completion_tokens - 1
        return self.usage.generation_seconds / later_tokens if later_tokens > 0 else None


@dataclass(slots=True)
class RequestContext:
    method: str
    path: str
    client: str | None = None
    # As they came, for a trace that the caller has begun.
    headers: Sequence[tuple[bytes, bytes]] = ()
    # The route's pattern, of which there are few, whatever paths are asked for.
    route: str = "other"
    # What it asks of a model, under OpenTelemetry's name, such as "chat".
    operation: str | None = None
    # It starts with the time, so that the ledger's index grows only at its end.
    id: str = field(default_factory=lambda: f"req_{time.time_ns():016x}{os.urandom(8).hex()}")
    began: float = field(default_factory=time.monotonic)
    body_bytes: int = 0
    load_seconds: float = 0.0
    status: int = HUNG_UP
    error: str | None = None
    account: Account | None = None
    is_admin: bool = False
    asked_model: str | None = None
    model: str | None = None
    # For an adapter, its base: adapters come and go, so they make no labels.
    base_model: str | None = None
    work: Work | None = None
    reply_id: str | None = None
    # The models that have admitted it, and the ledger's rows for it: more than one with fallbacks.
    admissions: int = 0
    rows: int = 0
    # Set for a batch's line, whose entry is recorded together with its result.
    recorder: Callable[[Entry], Awaitable[None]] | None = None
    # Ends the model's work for it, and records that work. Calling it again does nothing.
    stop: Callable[[], Awaitable[None]] | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    def timings(self) -> Timings:
        """Of work that one of our own models has done."""
        assert self.work is not None
        usage = self.work.usage
        # The first token comes out of the prompt's pass.
        later_tokens, seconds = max(0, usage.completion_tokens - 1), usage.generation_seconds
        return Timings(
            total_ms=milliseconds(self.seconds),
            load_ms=milliseconds(self.load_seconds),
            prepare_ms=milliseconds(self.work.lead_seconds - self.load_seconds),
            queue_ms=milliseconds(usage.queue_seconds),
            prompt_ms=milliseconds(usage.prompt_seconds),
            generation_ms=milliseconds(seconds),
            forward_passes=usage.passes,
            tokens_per_second=round(later_tokens / seconds, 2) if seconds else 0.0,
            cache=self.work.cache,
        )

    async def end(self, observers: Sequence["Observer"]) -> None:
        """However the request ended. A hang-up must not cancel this."""
        if self.stop:
            await self.stop()
        for observe in observers:
            observe(self)
        # They refer back to this, and would keep the prompt until a collection.
        self.stop = self.recorder = None


Observer = Callable[[RequestContext], None]
