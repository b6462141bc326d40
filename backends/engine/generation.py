"""The generation loop: schedule, run, advance, report."""

import time
from array import array
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from backends.base import Event, Generate, Load, ModelInfo, Score
from backends.engine.batch import Batch
from backends.engine.choice import Choice, Shared
from backends.engine.drafts.speculator import Drafts, Speculator
from backends.engine.drafts.undo import Undo
from backends.engine.grammar_shares import GrammarShares
from backends.engine.outcome import Outcome, Reader
from backends.engine.progress import Progress
from backends.engine.runtime import CacheFullError, Chunk, OutOfMemoryError, Runtime, Tokenizer
from backends.engine.scheduler import Scheduler
from backends.engine.scoring import Branch, Spellings, Tree
from backends.engine.seeds import SeedMemory
from backends.engine.sequence import Sequence
from backends.engine.stream_shares import StreamShares
from backends.errors import BackendError, RequestError

if TYPE_CHECKING:
    from backends.engine.sight import Sight

# Each report wakes the gateway and a client, which take a core from the compute threads. So
# steps that are faster than this share one. A job's first and last tokens never wait.
STREAM_REPORT_SECONDS = 0.03
# A job with nothing to stream reports too, so that a crash loses little of its count.
QUIET_REPORT_SECONDS = 0.5


@dataclass
class _Job:
    progress: Progress
    streams: bool
    unfinished: set[Sequence]
    tree: Tree | None = None
    has_spoken: bool = False

    def has_news(self, now: float, streams_are_due: bool) -> bool:
        if self.streams and self.progress.deltas:
            return streams_are_due or not self.has_spoken
        return self.progress.has_started and now - self.progress.reported_at > QUIET_REPORT_SECONDS


class GenerationEngine:
    def __init__(self, info: ModelInfo, runtime: Runtime, tokenizer: Tokenizer) -> None:
        self.info = info
        self.tokenizer = tokenizer
        self.scheduler = Scheduler(runtime, info.context, tokenizer.hidden_tokens)
        self.speculator = Speculator(redoes=not runtime.rewinds)
        self.runtime = runtime
        self.sight = _sight_of(runtime)
        self._seeds = SeedMemory()
        self._grammars, self._streams = GrammarShares(), StreamShares()
        self._spellings = Spellings(tokenizer)
        self._jobs: dict[int, _Job] = {}
        self._choices: dict[Sequence, Reader] = {}
        self._refusals: list[Event] = []
        self._next_report = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self._refusals)

    def add(self, job: int, request: Generate | Score, arrived: float) -> None:
        progress = Progress(job, arrived)
        try:
            if request.images and not self.sight:
                raise RequestError("this model takes no images")
            spans = self.sight.find_all(request) if self.sight and request.images else []
        except BackendError as error:
            self._refusals.append(progress.report(done=True, error=error))
            return
        if isinstance(request, Score):
            tree = Tree(request, progress, self.scheduler, self._spellings)
            self._jobs[job] = _Job(progress, False, set(), tree)
            self._grow(tree)
            return
        self._jobs[job] = _Job(progress, request.stream, set())
        shared = Shared(request, progress, self.tokenizer, self.info.context)
        records = self._seeds.records(request)
        for number, prompt in enumerate(request.prompts):
            tokens = array("i", prompt)
            for index in range(number * request.n, (number + 1) * request.n):
                choice = Choice(index, tokens, next(records), shared)
                if spans:
                    choice.sequence.place(spans[number])
                self._enter(choice)
                if choice.guide:
                    self._grammars.add(choice.sequence, choice.guide)

    def cancel(self, job: int) -> list[Event]:
        return self._end(job)

    def load(self) -> Load:
        scheduler = self.scheduler
        active = {self._choices[sequence].progress.job for sequence in scheduler.running}
        held = scheduler.cache.occupancy(scheduler.running)
        counts = scheduler.preemptions, self.speculator.drafted, self.speculator.kept
        return Load(len(active), self.runtime.capacity, *held, *counts)

    def step(self) -> list[Event]:
        events, self._refusals = self._refusals, []
        if self.sight:
            running, pace = self.scheduler.running, self.scheduler.pace
            if failure := self.sight.work(running, pace.last_step_seconds):
                events += self._fail(*failure)
        return events + self._pass() if self._jobs else events

    def _pass(self) -> list[Event]:
        may_draft = True
        if tiers := self.scheduler.tiers:
            tiers.before_step()
        while True:
            batch = self._schedule()
            chunks = batch.chunks
            if (tiers or self.sight) and not chunks:
                # All wait for a prompt to be restored, or for an image.
                return self._report()
            for sequence in chunks:
                self._choices[sequence].start()
            drafts = self.speculator.propose(batch, self._choices) if may_draft else None
            try:
                return self._run(chunks, drafts) + self._report()
            except CacheFullError:
                # A guess is worth less than another request's place.
                if drafts and drafts.tokens and not self.scheduler.cache.parked:
                    may_draft = False
                elif not self.scheduler.make_room():
                    full = BackendError("the request does not fit in the model's cache")
                    return self._fail(chunks, full)
            except OutOfMemoryError as error:
                # The others get another try without it.
                return self._fail([max(chunks, key=lambda s: len(chunks[s].tokens))], error)
            except BackendError as error:
                return self._fail(chunks, error)

    def _schedule(self) -> Batch:
        scheduler = self.scheduler
        resting = self._grammars.resting(self._choices) | self._streams.resting(scheduler.running)
        batch = scheduler.schedule(self._choices.keys() - resting if resting else None)
        # Nobody gains by a rest if the others are resting too, or waiting for a place.
        return batch if batch.chunks or not resting else scheduler.schedule()

    def _enter(self, choice: Reader) -> None:
        self._choices[choice.sequence] = choice
        self._jobs[choice.progress.job].unfinished.add(choice.sequence)
        self.scheduler.add(choice.sequence)

    def _grow(self, tree: Tree) -> None:
        # Half the places, so that a request which arrives meanwhile starts at once.
        for branch in tree.next_wave(max(1, self.runtime.max_running // 2)):
            if self.sight and (request := tree.request).images:
                sequence = branch.sequence
                sequence.place(self.sight.find(request.scope, request.images, sequence.tokens))
            self._enter(branch)

    def _run(self, chunks: dict[Sequence, Chunk], drafts: Drafts | None) -> list[Event]:
        began = time.perf_counter()
        choices = {self._choices[sequence]: chunk for sequence, chunk in chunks.items()}
        outcome, tokens = self._compute(choices, drafts.tokens if drafts else {})
        self.scheduler.pace.learn(tokens, seconds := time.perf_counter() - began)
        self._grammars.reckon(chunks, seconds)
        self._streams.reckon(chunks, seconds)
        for progress in {choice.progress for choice in choices}:
            progress.passes += 1
        if drafts:
            self.speculator.learn(drafts, outcome.kept)
        for choice in choices:
            if choice.sequence.marks:
                self.scheduler.cache.note_progress(choice.sequence)
            if choice.finished and choice not in outcome.failures:
                self._retire(choice.sequence)
        jobs = {choice.progress.job: error for choice, error in outcome.failures.items()}
        return [event for job, error in jobs.items() for event in self._end(job, error)]

    def _compute(
        self, chunks: dict[Reader, Chunk], guesses: dict[Sequence, list[int]]
    ) -> tuple[Outcome, int]:
        """One pass: what came of it, and how many tokens it had."""
        with closing(Undo(self.runtime, self.scheduler.cache)) as undo:
            undo.prepare(guesses, self.scheduler.running)
            extended = [_extend(chunk, guesses.get(c.sequence)) for c, chunk in chunks.items()]
            outcome = Outcome(self.runtime, self.runtime.forward(extended))
            outcome.deliver(chunks, guesses)
            for sequence, kept in outcome.kept.items():
                if kept < len(guesses[sequence]):
                    undo.take_back(sequence)
        return outcome, sum(len(chunk.tokens) for chunk in extended)

    def _report(self) -> list[Event]:
        now = time.monotonic()
        if is_due := now >= self._next_report:
            self._next_report = now + STREAM_REPORT_SECONDS
        events = []
        for number, job in list(self._jobs.items()):
            if job.tree:
                self._grow(job.tree)
            if not job.unfinished:
                events += self._end(number)
            elif job.has_news(now, is_due):
                job.has_spoken |= bool(job.progress.deltas)
                events.append(job.progress.report())
        return events

    def _fail(self, sequences: Iterable[Sequence], error: BackendError) -> list[Event]:
        jobs = [self._choices[sequence].progress.job for sequence in sequences]
        return [event for job in jobs for event in self._end(job, error)]

    def _end(self, number: int, error: BackendError | None = None) -> list[Event]:
        if number not in self._jobs:
            return []
        is_whole = not self._jobs[number].unfinished
        for sequence in list(self._jobs[number].unfinished):
            # After a failure the slot may hold less, or worse, than the sequence believes.
            self._retire(sequence, keep_cache=error is None)
        job = self._jobs.pop(number)
        event = job.progress.report(done=True, error=error)
        if job.tree:
            job.tree.close()
            event.logprobs = job.tree.logprobs if is_whole else []
        return [event]

    def _retire(self, sequence: Sequence, *, keep_cache: bool = True) -> None:
        choice = self._choices.pop(sequence)
        self._jobs[choice.progress.job].unfinished.remove(sequence)
        if self.sight and sequence.spans:
            self.sight.forget(sequence)
        if isinstance(choice, Branch):
            choice.tree.retire(choice, keep_cache=keep_cache)
            return
        choice.progress.dropped_tokens += sequence.dropped
        self.speculator.forget(choice)
        self._grammars.remove(sequence)
        self.scheduler.remove(sequence, keep_cache=keep_cache)


def _sight_of(runtime: Runtime) -> "Sight | None":
    if not (tower := getattr(runtime, "tower", None)):
        return None
    # Only a model that sees needs Pillow.
    from backends.engine.sight import Sight

    return Sight(tower, runtime.batch_tokens)


def _extend(chunk: Chunk, draft: list[int] | None) -> Chunk:
    if not draft:
        return chunk
    return replace(chunk, tokens=[*chunk.tokens, *draft], rows=chunk.rows + len(draft))
