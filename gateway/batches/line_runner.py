"""Runs one line through the inference service, and records its result exactly once."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from gateway.accounts.ledger import Entry
from gateway.batches import lines
from gateway.batches.lines import Line
from gateway.batches.records import Lease
from gateway.errors import GatewayError
from gateway.inference.context import Observer, RequestContext
from gateway.inference.service import InferenceService
from gateway.models.managed import NoRoomError

# Of a line that meets a failure. One that is told to wait does so for as long as its batch lasts.
MOST_TRIES = 4
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1, 60


@dataclass
class LineRunner:
    service: InferenceService
    # The API's decoder and encoder around the service: see `apis/openai/batch_lines.py`.
    answer: Callable[[InferenceService, RequestContext, bytes], Awaitable[str]]
    observers: Sequence[Observer]

    async def run(self, lease: Lease, line: Line, abandoned: asyncio.Event) -> None:
        """Raises GatewayError if the store fails, and the line is then still waiting."""
        failures, pause = 0, _FIRST_PAUSE_SECONDS
        while True:
            one_try = _Try(self, lease, line, failures + 1 == MOST_TRIES, abandoned)
            await one_try.run()
            if one_try.is_settled:
                return
            failures += not one_try.must_wait
            await asyncio.sleep(pause)
            pause = min(3 * pause, _LONGEST_PAUSE_SECONDS)


@dataclass
class _Try:
    runner: LineRunner
    lease: Lease
    line: Line
    is_last: bool
    # Set if the batch is cancelled. A line that is stopped otherwise is billed at its next run.
    abandoned: asyncio.Event
    is_settled: bool = False
    must_wait: bool = False
    _reply: str | None = None
    _failure: GatewayError | None = None

    async def run(self) -> None:
        service, (path, _, body) = self.runner.service, self.line.data.partition(b" ")
        context = RequestContext("POST", path.decode(), body_bytes=len(body))
        context.account = service.accounts.account_of(self.lease.key_id)
        context.recorder = partial(self._record, context)
        try:
            self._reply = await self.runner.answer(service, context, body)
        finally:
            await context.end(self.runner.observers)
        if not self.is_settled:
            await self._record(context)
        if self._failure:
            raise self._failure

    async def _record(self, context: RequestContext, *entries: Entry) -> None:
        ledger = self.runner.service.accounts.ledger
        if self._reply is not None and self._is_final(context):
            result = self.line.answered(context.status, context.id, self._reply)
            batch_id, key_id, _ = self.lease
            claim = partial(
                lines.finish, batch_id=batch_id, key_id=key_id, asked=self.line, result=result
            )
            self.is_settled = True
            try:
                await ledger.record_with(claim, *entries)
            except GatewayError as error:
                self._failure = error
        elif entries and self.abandoned.is_set():
            await ledger.record(*entries)

    def _is_final(self, context: RequestContext) -> bool:
        model = self.runner.service.catalog.models.get(context.base_model or "")
        cannot_load = model and model.failure and not isinstance(model.failure, NoRoomError)
        if cannot_load or context.error == "insufficient_quota":
            return True
        self.must_wait = context.status in (429, 503)
        return not self.must_wait and (self.is_last or context.status < 500)
