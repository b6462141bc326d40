"""All that is known of one HTTP request, and the middleware that hands it to its observers."""

import os
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from backends.base import Task, Usage

if TYPE_CHECKING:
    from gateway.accounts.ledger import Entry
    from gateway.accounts.limits import Account

# nginx's status for a client that went before any reply.
HUNG_UP = 499
Outcome = Literal["ok", "cancelled", "failed"]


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
    reply_id: str | None = None
    finish_reasons: dict[int, str] = field(default_factory=dict)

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
    scope: Scope
    # It starts with the time, so that the ledger's index grows only at its end.
    id: str = field(default_factory=lambda: f"req_{time.time_ns():016x}{os.urandom(8).hex()}")
    began: float = field(default_factory=time.monotonic)
    body_bytes: int = 0
    status: int = HUNG_UP
    error: str | None = None
    account: "Account | None" = None
    is_admin: bool = False
    asked_model: str | None = None
    model: str | None = None
    # For an adapter, its base: adapters come and go, so they make no labels.
    base_model: str | None = None
    work: Work | None = None
    # The models that have admitted it, and the ledger's rows for it: more than one with fallbacks.
    admissions: int = 0
    rows: int = 0
    # Set for a batch's line, whose entry is recorded together with its result.
    recorder: "Callable[[Entry], Awaitable[None]] | None" = None
    # Runs when the handler has ended, however it ended, and cannot be cancelled by a hang-up.
    cleanup: Callable[[], Awaitable[None]] | None = None

    @property
    def route(self) -> str:
        """The route's pattern, of which there are few, whatever paths are asked for."""
        return getattr(self.scope.get("route"), "path", "other")

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began


Observer = Callable[[RequestContext], None]


def visit_of(scope: Scope) -> RequestContext:
    visit: RequestContext = scope["state"]["visit"]
    return visit


class Visits:
    def __init__(self, app: ASGIApp, observers: Sequence[Observer]) -> None:
        self._app = app
        self._observers = observers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = scope.setdefault("state", {})["visit"] = RequestContext(scope)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                visit.status = message["status"]
                limits = visit.account.headers() if visit.account else []
                own_id = (b"x-request-id", visit.id.encode())
                message["headers"] = [*message["headers"], own_id, *limits]
            await send(message)

        try:
            await self._app(scope, receive, send_with_headers)
        finally:
            if visit.cleanup:
                await visit.cleanup()
            for observe in self._observers:
                observe(visit)
            # They refer to each other, and would keep the prompt until a collection.
            del scope["state"]["visit"]
            visit.cleanup = None
