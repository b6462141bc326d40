"""An engine for a model that does one request at a time, in pieces that others can come between."""

import logging
import time
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Any

from backends.base import Event, Load, ModelInfo, Usage
from backends.errors import BackendError, RequestError
from backends.system.logs import explain

log = logging.getLogger(__name__)

# A turn goes on while its pieces are this quick and give nothing.
_TURN_SECONDS = 0.1


class Reporter:
    """Where a request's work puts what it has made, and counts what it has used."""

    def __init__(self, job: int) -> None:
        self.usage = Usage()
        self.unsent: list[Event] = []
        self._job = job

    def send(self, **fields: Any) -> None:
        """`fields` are those of an Event."""
        self.unsent.append(Event(self._job, usage=replace(self.usage), **fields))


# It yields before each slow piece, and not after, so that the last piece also ends the request.
Work = Callable[[Any, Reporter], Generator[None, None, None]]


@dataclass
class _Job:
    owner: str
    pieces: Generator[None, None, None]
    reporter: Reporter
    arrived: float
    started: float | None = None


class StepwiseEngine:
    """Owners take turns, and so do the requests of each."""

    tokenizer = None
    runtime = None

    def __init__(self, info: ModelInfo, works: dict[type, Work]) -> None:
        """`works` has the function that carries out each type of request."""
        self.info = info
        self._works = works
        self._jobs: dict[int, _Job] = {}
        # In the order of their turns.
        self._waiting: dict[str, deque[int]] = {}
        # The job that had the last turn, and its owner.
        self._last, self._last_owner = -1, ""

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def add(self, job: int, request: Any, arrived: float) -> None:
        reporter = Reporter(job)
        pieces = self._works.get(type(request), _refuse)(request, reporter)
        self._jobs[job] = _Job(request.owner, pieces, reporter, arrived)
        self._waiting.setdefault(request.owner, deque()).append(job)

    def cancel(self, job: int) -> list[Event]:
        return self._end(job) if job in self._jobs else []

    def load(self) -> Load:
        return Load(active=sum(job.started is not None for job in self._jobs.values()))

    def step(self) -> list[Event]:
        job = self._jobs[number := self._next()]
        began = time.monotonic()
        job.started = job.started or began
        try:
            for _ in job.pieces:
                if job.reporter.unsent or time.monotonic() - began > _TURN_SECONDS:
                    events, job.reporter.unsent = job.reporter.unsent, []
                    return events
        except BackendError as error:
            return self._end(number, error=str(error), fault=error.fault)
        except Exception as error:  # Requests share no state, so the others can go on.
            log.exception("a request failed")
            return self._end(number, error=explain(error))
        return self._end(number)

    def _next(self) -> int:
        """The last to run goes to the back only now, and so behind any that came meanwhile."""
        if self._last in self._jobs:
            self._waiting[self._jobs[self._last].owner].rotate(-1)
        if self._last_owner in self._waiting:
            self._waiting[self._last_owner] = self._waiting.pop(self._last_owner)
        self._last_owner, numbers = next(iter(self._waiting.items()))
        self._last = numbers[0]
        return numbers[0]

    def _end(self, number: int, **failure: Any) -> list[Event]:
        job, now = self._jobs.pop(number), time.monotonic()
        job.pieces.close()
        self._waiting[job.owner].remove(number)
        if not self._waiting[job.owner]:
            del self._waiting[job.owner]
        usage, started = job.reporter.usage, job.started or now
        usage.queue_seconds, usage.generation_seconds = started - job.arrived, now - started
        job.reporter.send(done=True, **failure)
        return job.reporter.unsent


def _refuse(request: object, reporter: Reporter) -> Generator[None, None, None]:
    yield
    raise RequestError("this model has no tokenizer, and takes no text as tokens")
