"""Passes one request on to an upstream, and accounts for it."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from pydantic import ValidationError

from backends.base import Task, Usage
from gateway.errors import GatewayError, validated
from gateway.inference.attempt import Attempt
from gateway.inference.context import Work
from gateway.inference.upstream.estimates import estimate, prompt_of, text_of
from gateway.inference.upstream.replies import Chunks, Json, check_whole, choices_of
from gateway.models.upstream_errors import broken
from schemas.common import TokenUsage
from schemas.openai.upstream import Relayed

if TYPE_CHECKING:
    from aiohttp import ClientResponse

_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "n_predict", "max_new_tokens")
# For a key with a budget, which has to know the most that a reply can cost.
_USUAL_REPLY_TOKENS = 4096
# More would not fit the ledger's sums, and cannot be true.
_MOST_TOKENS = 2**40


class Relay:
    def __init__(self, attempt: Attempt, task: Task, path: str, fields: Json) -> None:
        """`path` follows the upstream's base URL, and `fields` are in OpenAI's terms."""
        self._asked = validated(Relayed, fields)
        self._attempt, self._target = attempt, attempt.find(self._asked.model)
        assert self._target.model.upstream is not None
        self._upstream = self._target.model.upstream
        self._task, self._path, self._fields = task, path, dict(fields)
        for name in ("max_tokens", "max_completion_tokens", "seed"):
            if fields.get(name) == -1:
                del self._fields[name]
        given = fields.get("prompt")
        is_many = isinstance(given, list) and given and not isinstance(given[0], int)
        prompts, n = len(given or []) if is_many else 1, max(self._asked.n, self._asked.n_cmpl)
        # The replies that come back, and those that are written to choose them from.
        self._choices, self._samples = prompts * n, prompts * max(n, self._asked.best_of)
        self.streams = self._asked.stream and task == "generate"
        self._work: Work | None = None
        self._response: ClientResponse | None = None
        self._prompt_tokens: int | None = None
        self._reported: TokenUsage | None = None
        self._raw_usage: Json = {}
        self._written: list[str] = []
        self._is_counted = False

    async def whole(self) -> Json:
        with self._unbilled_if_it_fails():
            body = await self._upstream.whole(await self._send())
            check_whole(self._upstream.name, self._task, body)
        self._note(body)
        await self._count()
        await self._attempt.settle()
        if self._reported is None:
            body["usage"] = self._estimated_usage()
        return self._renamed(body)

    async def chunks(self) -> AsyncIterator[Json]:
        """Returns once the first has come, so that a failure up to then can go to a fallback."""
        options = self._fields.get("stream_options") or {}
        self._fields["stream_options"] = options | {"include_usage": True}
        with self._unbilled_if_it_fails():
            chunks = Chunks(self._upstream, await self._send())
            await chunks.open()
        return self._pass_through(chunks)

    async def _send(self) -> "ClientResponse":
        await self._attempt.admit(
            self._asked.model, self._target, self._asked.end_user, self._count
        )
        await self._keep_within_limits()
        self._work = self._attempt.begin(self._task)
        self._response = await self._upstream.post(self._path, self._fields)
        return self._response

    @contextmanager
    def _unbilled_if_it_fails(self) -> Iterator[None]:
        """As with a request that we refuse ourselves: the caller has had nothing."""
        try:
            yield
        except GatewayError:
            self._work = None
            self._attempt.waive()
            if self._response is not None:
                self._response.close()
            raise

    async def _keep_within_limits(self) -> None:
        key, asked, settings = self._attempt.key, self._asked, self._target.model.settings
        if key.budget is None and not key.tpm:
            return
        prompt, choices = await self._prompt(), self._samples if self._task == "generate" else 0
        limits = asked.max_completion_tokens, asked.max_tokens, self._usual_limit(prompt)
        longest = next(each for each in limits if each is not None)
        granted = await self._attempt.lease.reserve(
            prompt, prompt + choices * min(1, longest), prompt + choices * longest
        )
        if choices and key.budget is not None:
            # OpenAI has dropped the older name for some chat models, and Ollama lacks the newer.
            is_newer = "messages" in self._fields and "openai.com" in (settings.base_url or "")
            usual = "max_completion_tokens" if is_newer else "max_tokens"
            names = [name for name in _LIMIT_FIELDS if self._fields.pop(name, None) is not None]
            self._fields |= dict.fromkeys(names or [usual], (granted - prompt) // choices)

    def _usual_limit(self, prompt: int) -> int:
        """Some servers refuse a limit beyond their context, and `prompt` is only a guess."""
        settings = self._target.model.settings
        room = settings.context and max(1, settings.context - prompt * 5 // 4 - 64)
        return settings.defaults.max_tokens or room or _USUAL_REPLY_TOKENS

    async def _pass_through(self, chunks: Chunks) -> AsyncIterator[Json]:
        """From the last `finish_reason` on, chunks wait for the ledger."""
        held, started, finished = list[Json](), set[str](), set[str]()
        try:
            while (chunk := await chunks.next()) is not None:
                for choice in self._note(last := chunk):
                    started.add(index := str(choice.get("index")))
                    finished |= {index} if choice.get("finish_reason") else set()
                if chunk.get("choices") or not chunk.get("usage"):
                    held.append(self._renamed(chunk) | {"usage": None})
                if started == finished and len(finished) >= self._choices:
                    chunks.expect_end()
                else:
                    while held:
                        yield held.pop(0)
            if not finished or started != finished:
                raise broken(self._upstream.name, "ended its stream before the reply was whole")
        except GatewayError:
            await self._count()
            with suppress(GatewayError):
                await self._attempt.settle("failed")
            raise
        await self._count()
        await self._attempt.settle()
        if self._asked.stream_options.include_usage:
            usage = self._raw_usage if self._reported else self._estimated_usage()
            held.append(self._renamed(last) | {"choices": [], "usage": usage})
        for chunk in held:
            yield chunk

    def _note(self, body: Json) -> list[Json]:
        """Returns its choices. Nothing in it is sure to have the right shape."""
        if isinstance(usage := body.get("usage"), dict):
            with suppress(ValidationError):
                self._take_usage(usage)
        choices = choices_of(body)
        self._written += filter(None, map(text_of, choices))
        return choices

    def _take_usage(self, usage: Json) -> None:
        read = TokenUsage.of(usage)
        read.input_tokens = read.input_tokens or read.total_tokens - read.output_tokens
        counts = (
            read.input_tokens,
            read.output_tokens,
            read.input_tokens_details.cached_tokens,
            read.output_tokens_details.reasoning_tokens,
        )
        if read.input_tokens and all(0 <= each < _MOST_TOKENS for each in counts):
            self._reported, self._raw_usage = read, usage

    async def _count(self) -> None:
        if self._is_counted or (work := self._work) is None:
            return
        if self._response is not None:
            # One that is not read to its end is closed, which is what stops the upstream.
            self._response.release()
        if (read := self._reported) is None:
            written = await estimate(self._attempt, ["".join(self._written)])
            written = written * self._samples // self._choices
            usage, work.is_estimated = Usage(await self._prompt(), 0, written), True
        else:
            cached = read.input_tokens_details.cached_tokens
            usage = Usage(read.input_tokens, cached, read.output_tokens)
            work.reasoning_tokens = read.output_tokens_details.reasoning_tokens
        usage.generation_seconds = self._attempt.context.seconds - work.lead_seconds
        self._attempt.count(usage)
        self._is_counted = True

    async def _prompt(self) -> int:
        if self._prompt_tokens is None:
            self._prompt_tokens = await estimate(self._attempt, prompt_of(self._fields))
        return self._prompt_tokens

    def _estimated_usage(self) -> Json:
        assert self._work is not None
        usage = self._work.usage
        read, written = usage.prompt_tokens, usage.completion_tokens
        counts = {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
        }
        return counts | {"estimated": True}

    def _renamed(self, body: Json) -> Json:
        for choice in choices_of(body):
            said = choice.get("delta") or choice.get("message")
            # vLLM's name. It stays as well, for clients that read that one.
            if isinstance(said, dict) and isinstance(said.get("reasoning"), str):
                said["reasoning_content"] = said.get("reasoning_content") or said["reasoning"]
        return body | {"model": self._asked.model}
