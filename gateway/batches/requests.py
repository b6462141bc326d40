"""Runs one line through the routes that a live request takes, and records it exactly once."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.accounts.ledger import Entry
from gateway.accounts.registry import AccountRegistry
from gateway.batches import lines
from gateway.batches.lines import Line
from gateway.batches.records import Lease
from gateway.errors import APIError
from gateway.inference.context import Observer, RequestContext, Visits, visit_of
from gateway.models.catalog import Catalog
from gateway.models.managed import NoRoomError

# Of a line that meets a failure. One that is told to wait does so for as long as its batch lasts.
MOST_TRIES = 4
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1, 60


@dataclass
class Desk:
    """What all the lines of all batches share."""

    routes: ASGIApp
    observers: Sequence[Observer]
    accounts: AccountRegistry
    catalog: Catalog


@dataclass
class Attempt:
    desk: Desk
    lease: Lease
    line: Line
    is_last: bool
    # Set if the batch is cancelled. A line that is stopped otherwise is billed at its next run.
    abandoned: asyncio.Event
    is_settled: bool = False
    must_wait: bool = False
    _body: list[bytes] = field(default_factory=list)
    _is_answered: bool = False
    _visit: RequestContext | None = None
    _failure: APIError | None = None

    async def run(self) -> None:
        path, _, body = self.line.data.partition(b" ")
        scope: Scope = {"type": "http", "method": "POST", "path": path.decode(), "headers": []}
        # From this version on, a reply does not listen for its client to go.
        scope["asgi"] = {"spec_version": "2.4"}

        async def receive() -> Message:
            return {"type": "http.request", "body": body}

        await Visits(self._enter, self.desk.observers)(scope, receive, self._keep)
        if self._failure:
            raise self._failure
        if not self.is_settled:
            await self._record()
        # They refer to each other, and would keep the line until a collection.
        self._visit = None

    async def _enter(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = self._visit = visit_of(scope)
        visit.account = self.desk.accounts.account_of(self.lease.key_id)
        visit.body_bytes, visit.recorder = len(self.line.data), self._record
        await self.desk.routes(scope, receive, send)

    async def _keep(self, message: Message) -> None:
        if message["type"] == "http.response.body":
            self._body.append(message.get("body", b""))
            self._is_answered = not message.get("more_body")

    async def _record(self, *entries: Entry) -> None:
        visit, ledger = self._visit, self.desk.accounts.ledger
        assert visit is not None
        if self._is_answered and self._is_final(visit):
            result = self.line.answered(visit.status, visit.id, b"".join(self._body))
            claim = partial(lines.finish, batch_id=self.lease.batch_id, result=result)
            self.is_settled = True
            try:
                await ledger.record_with(claim, *entries)
            except APIError as error:
                self._failure = error
        elif entries and self.abandoned.is_set():
            await ledger.record(*entries)

    def _is_final(self, visit: RequestContext) -> bool:
        model = self.desk.catalog.models.get(visit.base_model or "")
        cannot_load = model and model.failure and not isinstance(model.failure, NoRoomError)
        if cannot_load or visit.error == "insufficient_quota":
            return True
        self.must_wait = visit.status in (429, 503)
        return not self.must_wait and (self.is_last or visit.status < 500)


async def run_line(desk: Desk, lease: Lease, line: Line, abandoned: asyncio.Event) -> None:
    """Raises APIError if the store fails, and the line is then still waiting."""
    failures, pause = 0, _FIRST_PAUSE_SECONDS
    while True:
        attempt = Attempt(desk, lease, line, failures + 1 == MOST_TRIES, abandoned)
        await attempt.run()
        if attempt.is_settled:
            return
        failures += not attempt.must_wait
        await asyncio.sleep(pause)
        pause = min(3 * pause, _LONGEST_PAUSE_SECONDS)
