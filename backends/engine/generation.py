"""The generation loop: schedule, run, advance, report."""

import time
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from backends.base import Event, Generate, Load, ModelInfo
from backends.engine.choice import Choice, Shared
from backends.engine.draws import Draw, Drawn
from backends.engine.progress import Progress
from backends.engine.runtime import CacheFullError, Chunk, OutOfMemoryError, Runtime, Tokenizer
from backends.engine.scheduler import Scheduler
from backends.engine.seeds import SeedMemory
from backends.engine.sequence import Sequence
from backends.errors import BackendError

# Each report wakes the gateway and a client, which take a core from the compute threads. So
# steps that are faster than this share one. A job's first and last tokens never wait.
STREAM_REPORT_SECONDS = 0.03
# A job that is not streamed reports too, so that a crash loses little of its count.
QUIET_REPORT_SECONDS = 0.5


@dataclass
class _Job:
    progress: Progress
    streams: bool
    unfinished: set[Sequence]
    has_spoken: bool = False

    def has_news(self, now: float, streams_are_due: bool) -> bool:
        if not self.progress.deltas:
            return False
        if self.streams:
            return streams_are_due or not self.has_spoken
        return now - self.progress.reported_at > QUIET_REPORT_SECONDS


class GenerationEngine:
    def __init__(self, info: ModelInfo, runtime: Runtime, tokenizer: Tokenizer) -> None:
        self.info = info
        self.tokenizer = tokenizer
        self.scheduler = Scheduler(runtime)
        self._runtime = runtime
        self._seeds = SeedMemory()
        self._jobs: dict[int, _Job] = {}
        self._choices: dict[Sequence, Choice] = {}
        self._next_report = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def add(self, job: int, request: Generate, arrived: float) -> None:
        progress = Progress(job, arrived)
        self._jobs[job] = _Job(progress, request.stream, set())
        shared = Shared(request, progress, self.tokenizer, self.info.context)
        records = self._seeds.records(request)
        for number, prompt in enumerate(request.prompts):
            tokens = array("i", prompt)
            for index in range(number * request.n, (number + 1) * request.n):
                choice = Choice(index, tokens, next(records), shared)
                self._choices[choice.sequence] = choice
                self._jobs[job].unfinished.add(choice.sequence)
                self.scheduler.add(choice.sequence)

    def cancel(self, job: int) -> list[Event]:
        return self._end(job)

    def load(self) -> Load:
        scheduler = self.scheduler
        active = {self._choices[sequence].progress.job for sequence in scheduler.running}
        held = scheduler.cache.occupancy(scheduler.running)
        return Load(len(active), self._runtime.capacity, *held, scheduler.preemptions)

    def step(self) -> list[Event]:
        while True:
            batch = self.scheduler.schedule()
            for sequence in batch:
                self._choices[sequence].start()
            try:
                logits = self._runtime.forward(list(batch.values()))
                return self._advance(batch, logits) + self._report()
            except CacheFullError:
                if not self.scheduler.make_room():
                    return self._fail(batch, "the request does not fit in the model's cache")
            except OutOfMemoryError as error:
                # The others get another try without it.
                return self._fail(
                    [max(batch, key=lambda each: len(batch[each].tokens))], str(error)
                )
            except BackendError as error:
                return self._fail(batch, str(error))

    def _advance(self, batch: dict[Sequence, Chunk], logits: Any) -> list[Event]:
        # A failure here belongs to one request, and the others go on.
        failures: dict[Sequence, str] = {}
        draws: list[Draw] = []
        for sequence, chunk in batch.items():
            try:
                draws += self._choices[sequence].draws(chunk.rows)
            except BackendError as error:
                failures[sequence] = str(error)
                draws += [Draw(token=0)] * chunk.rows
        results = iter(self._runtime.draw(logits, draws) if draws else [])
        for sequence, chunk in batch.items():
            self._choices[sequence].count_computed(len(chunk.tokens))
            rows = list(islice(results, chunk.rows))
            if sequence not in failures and (failure := self._take(self._choices[sequence], rows)):
                failures[sequence] = failure
        jobs = {self._choices[sequence].progress.job: error for sequence, error in failures.items()}
        return [event for job, error in jobs.items() for event in self._end(job, error)]

    def _take(self, choice: Choice, rows: list[Drawn | None]) -> str | None:
        """Give a choice its rows, and return what went wrong, if anything did."""
        try:
            for drawn in rows:
                if drawn is None:
                    return "the model gave logits that are not numbers"
                choice.advance(drawn)
        except BackendError as error:
            return str(error)
        if choice.finished:
            self._retire(choice.sequence)
        return None

    def _report(self) -> list[Event]:
        now = time.monotonic()
        if is_due := now >= self._next_report:
            self._next_report = now + STREAM_REPORT_SECONDS
        events = []
        for number, job in list(self._jobs.items()):
            if not job.unfinished:
                events += self._end(number)
            elif job.has_news(now, is_due):
                job.has_spoken = True
                events.append(job.progress.report())
        return events

    def _fail(self, sequences: Iterable[Sequence], error: str) -> list[Event]:
        jobs = [self._choices[sequence].progress.job for sequence in sequences]
        return [event for job in jobs for event in self._end(job, error)]

    def _end(self, number: int, error: str | None = None) -> list[Event]:
        if number not in self._jobs:
            return []
        for sequence in list(self._jobs[number].unfinished):
            # After a failure the slot may hold less, or worse, than the sequence believes.
            self._retire(sequence, keep_cache=error is None)
        return [self._jobs.pop(number).progress.report(done=True, error=error)]

    def _retire(self, sequence: Sequence, *, keep_cache: bool = True) -> None:
        choice = self._choices.pop(sequence)
        self._jobs[choice.progress.job].unfinished.remove(sequence)
        self.scheduler.remove(sequence, keep_cache=keep_cache)
