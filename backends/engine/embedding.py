"""The embedding loop: fills each pass with inputs from all waiting requests."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from backends.base import Embed, Event, Load, ModelInfo
from backends.engine.progress import Progress
from backends.engine.runtime import Encoder, Tokenizer
from backends.engine.sampler import Floats
from backends.errors import BackendError


@dataclass
class _Job:
    request: Embed
    progress: Progress
    # The length and position of each input that is still to do, in order.
    remaining: list[tuple[int, int]]
    vectors: list[bytes]

    def take(self, room: int) -> int | None:
        """The longest input that fits. So like lengths go together, and gaps get filled."""
        fitting = bisect_left(self.remaining, (room + 1, 0))
        if fitting == 0:
            return None
        self.progress.start()
        return self.remaining.pop(fitting - 1)[1]


class EmbeddingEngine:
    def __init__(
        self,
        info: ModelInfo,
        encoder: Encoder,
        tokenizer: Tokenizer,
        *,
        normalize: bool,
        squash: bool = False,
        head: Callable[[Floats], Floats] = np.asarray,
    ) -> None:
        """`head` follows the pooling. `squash` puts scores through the logistic function."""
        self.info = info
        self.tokenizer = tokenizer
        self.runtime = encoder
        self._normalize = normalize
        self._squash = squash
        self._head = head
        self._jobs: dict[int, _Job] = {}
        # For each owner: the last pass that it went first in, and how many it has.
        self._led: dict[str, tuple[int, int]] = {}
        self._passes = 0

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def add(self, job: int, request: Embed, arrived: float) -> None:
        remaining = sorted((len(tokens), at) for at, tokens in enumerate(request.inputs))
        self._jobs[job] = _Job(request, Progress(job, arrived), remaining, [b""] * len(remaining))

    def cancel(self, job: int) -> list[Event]:
        return self._end(job)

    def load(self) -> Load:
        return Load(active=sum(job.progress.has_started for job in self._jobs.values()))

    def step(self) -> list[Event]:
        batch = self._schedule()
        jobs = {job.progress.job: job for job, _ in batch}
        try:
            vectors = self._head(self.runtime.encode([job.request.inputs[at] for job, at in batch]))
            if not np.isfinite(vectors).all():
                raise BackendError("the model gave a vector that is not numbers")
        except BackendError as error:
            return [event for number in jobs for event in self._end(number, error)]
        for (job, at), vector in zip(batch, vectors, strict=True):
            job.vectors[at] = self._pack(vector, job.request.dimensions)
            job.progress.prompt_tokens += len(job.request.inputs[at])
        finished = [number for number, job in jobs.items() if not job.remaining]
        return [event for number in finished for event in self._end(number)]

    def _schedule(self) -> list[tuple[_Job, int]]:
        batch: list[tuple[_Job, int]] = []
        room = self.runtime.batch_tokens
        for job in self._in_turn():
            while len(batch) < self.runtime.batch_inputs:
                # The first input goes in even if it is longer than a batch should be.
                at = job.take(room if batch else self.info.context)
                if at is None:
                    break
                batch.append((job, at))
                room -= len(job.request.inputs[at])
        return batch

    def _in_turn(self) -> list[_Job]:
        """Owners take turns to go first, and so do an owner's oldest job and its smallest.

        So a query is not stuck behind a corpus, nor a corpus behind a flood of queries.
        """
        jobs = list(self._jobs.values())
        jobs = [job for job in jobs if not job.request.background] or jobs
        owners = dict.fromkeys(job.request.owner for job in jobs)
        leader = min(owners, key=lambda owner: self._led.setdefault(owner, (0, 0)))
        self._passes += 1
        self._led[leader] = (self._passes, self._led[leader][1] + 1)
        if self._led[leader][1] % 2:
            jobs.sort(key=lambda job: len(job.remaining))
        return sorted(jobs, key=lambda job: job.request.owner != leader)

    def _pack(self, vector: Floats, dimensions: int | None) -> bytes:
        vector = np.exp(-np.logaddexp(0, -vector)) if self._squash else vector[:dimensions]
        if self._normalize or dimensions is not None:
            vector = vector / max(float(np.linalg.norm(vector)), 1e-12)
        return vector.astype("<f4").tobytes()

    def _end(self, number: int, error: BackendError | None = None) -> list[Event]:
        job = self._jobs.pop(number, None)
        if job is None:
            return []
        event = job.progress.report(done=True, error=error)
        if not job.remaining and error is None:
            event.vectors = job.vectors
        return [event]
