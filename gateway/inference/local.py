"""Carries an attempt out on a model that one of our own workers runs."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from backends import base
from backends.audio import Recording
from backends.base import Delta, Detokenize, Embed, Event, Generate, Grammar, Score, Task, Tokenize
from backends.errors import BackendError
from gateway.constraints import budget
from gateway.errors import GatewayError
from gateway.inference.attempt import Attempt
from gateway.inference.misses.explanation import Precedent
from gateway.models.catalog import Target
from gateway.models.job import Job
from gateway.models.served import ServedModel


class LocalExecutor:
    model: ServedModel

    def __init__(self, attempt: Attempt, target: Target) -> None:
        self.attempt = attempt
        # Whose cached work it may use.
        self.scope = "" if attempt.settings.share_prefix_cache else attempt.key.id
        self._adapter = target.adapter.spec if target.adapter else None
        self._job: Job | None = None
        self._read_unsent: Callable[[list[Delta]], object] | None = None

    @classmethod
    async def admit(
        cls, attempt: Attempt, name: str | None, task: Task | None = None, user: str = ""
    ) -> "LocalExecutor":
        """Finds the model, passes admission and loads it, before any work is spent."""
        target = attempt.find(name, task)
        if target.model.upstream:
            message = (
                f"Another server runs the model {target.id!r}, and this route is not passed on."
            )
            raise GatewayError(message, param="model", code="unsupported_parameter")
        attempt.catalog.check_capable(target, task, attempt.key.models)
        executor = cls(attempt, target)
        await attempt.admit(name, target, user, executor._stop)
        executor.model = await attempt.load(target)
        # What a model can do is known only once it has been loaded.
        attempt.catalog.check_capable(target, task, attempt.key.models)
        return executor

    async def ask(
        self, request: Tokenize | base.TokenizeImage | Detokenize | Grammar | Recording
    ) -> Event:
        """For a request that is not billed, and is answered in one event."""
        self._job = Job(self.model.backend)
        await self._job.submit(replace(request, owner=self.attempt.key.id))
        return await self._job.next()

    async def tokenize(
        self,
        texts: list[str],
        escape: Callable[[str], str] | None = None,
        *,
        add_special: bool,
        truncate: int | None = None,
    ) -> list[list[int]]:
        if escape:
            texts = await self.attempt.prepare(lambda: list(map(escape, budget.each(texts))))
        return (await self.ask(Tokenize(texts, add_special, truncate))).tokens

    async def run(self, task: Task, request: Score | Embed) -> Event:
        """For a request that is billed, and is answered in one event."""
        attempt, tokens = self.attempt, sum(map(len, request.inputs))
        await attempt.lease.reserve(tokens, tokens, tokens)
        if isinstance(request, Score):
            request = replace(request, scope=self.scope, adapter=self._adapter)
        else:
            request = replace(request, background=attempt.in_batch)
        await self.submit(task, replace(request, owner=attempt.key.id))
        event = await self.next()
        await attempt.settle()
        return event

    async def start(
        self,
        request: Generate,
        read_unsent: Callable[[list[Delta]], object],
        precedent: Precedent | None,
    ) -> None:
        """`read_unsent` gets the deltas that came too late for a caller who has gone."""
        attempt, self._read_unsent = self.attempt, read_unsent
        request = replace(
            request,
            max_tokens=await self._tokens_within_budget(request),
            owner=attempt.key.id,
            scope=self.scope,
            adapter=self._adapter,
            background=attempt.in_batch,
            remember_draws=attempt.settings.remember_draws,
        )
        await self.submit("generate", request, precedent)

    async def next(self) -> Event:
        """The started request's next event. After the last, settle before replying."""
        assert self._job is not None
        try:
            return await self._job.next()
        except BackendError:
            with suppress(GatewayError):
                await self.attempt.settle("failed")
            raise

    async def submit(
        self, task: Task, request: base.Request, precedent: Precedent | None = None
    ) -> None:
        """For a request that is billed, once its cost is reserved."""
        self._job = Job(self.model.backend, self.attempt.count)
        self.attempt.begin(task, request).precedent = precedent
        try:
            await self._job.submit(request)
        except BaseException:
            self.attempt.waive()
            raise

    async def _tokens_within_budget(self, request: Generate) -> int | None:
        prompt, choices = sum(map(len, request.prompts)), len(request.prompts) * request.n
        context = self.model.info.context
        longest = context if request.max_tokens is None else request.max_tokens
        if request.anchor is None:
            longest = min(longest, context - min(map(len, request.prompts)))
        least, most = prompt + choices * min(1, longest), prompt + choices * longest
        granted = await self.attempt.lease.reserve(prompt, least, most)
        return request.max_tokens if granted == most else (granted - prompt) // choices

    async def _stop(self) -> None:
        if self._job and (unsent := await self._job.stop()) and self._read_unsent:
            self._read_unsent(unsent)
