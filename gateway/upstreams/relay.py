"""Passes one request on to an upstream, and accounts for it."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pydantic import RootModel, ValidationError
from starlette.responses import Response

from backends.base import Task, Usage
from backends.spec import DEFAULT_CONTEXT
from gateway.call import Call
from gateway.errors import APIError, renaming
from gateway.models.catalog import Target
from gateway.operations.visit import Work
from gateway.streaming import event_stream
from gateway.upstreams.estimates import estimate, text_of
from gateway.upstreams.failures import broken
from schemas.common import TokenUsage
from schemas.upstream import Relayed

if TYPE_CHECKING:
    from aiohttp import ClientResponse

TASKS: dict[str, Task] = {
    "/v1/chat/completions": "generate",
    "/v1/completions": "generate",
    "/v1/embeddings": "embed",
    "/v1/rerank": "rerank",
    "/v2/rerank": "rerank",
}
_PROMPT_FIELDS = ("messages", "tools", "prompt", "suffix", "input", "query", "documents")
# More would not fit the ledger's sums, and cannot be true.
_MOST_TOKENS = 2**40

Json = dict[str, Any]
Event = RootModel[Any]


class Relay:
    def __init__(self, call: Call, target: Target, path: str, fields: Json) -> None:
        assert target.resident.upstream is not None
        with renaming({}):
            self._asked = Relayed.model_validate(fields)
        self._call, self._target, self._upstream = call, target, target.resident.upstream
        self._path, self._task, self._fields = path[len("/v1") :], TASKS[path], dict(fields)
        self._streams = self._asked.stream and self._task == "generate"
        self._response: ClientResponse | None = None
        self._prompt_tokens: int | None = None
        self._reported: TokenUsage | None = None
        self._raw_usage: Json = {}
        self._written: list[str] = []
        self._is_counted = False

    async def respond(self) -> Response:
        if self._streams:
            chunks = await self.chunks()
            return event_stream(([Event(each)] async for each in chunks), self._call, {})
        body = await self._upstream.whole(await self._send())
        self._note(body)
        await self._count()
        await self._call.settle()
        if self._reported is None:
            body["usage"] = self._estimated_usage()
        return Response(Event(self._renamed(body)).model_dump_json(), media_type="application/json")

    async def chunks(self) -> AsyncIterator[Json]:
        """Returns once the first has come, so that a failure up to then can go to a fallback."""
        options = self._fields.get("stream_options") or {}
        self._fields["stream_options"] = options | {"include_usage": True}
        events = self._upstream.events(await self._send())
        if (first := await anext(events, None)) is None:
            raise broken(self._upstream.name, "sent no stream")
        return self._pass_through(first, events)

    async def _send(self) -> "ClientResponse":
        call = self._call
        await call.enter(self._asked.model, self._target, self._asked.end_user)
        await self._keep_within_limits()
        call.work = call.visit.work = Work(self._task, None, lead_seconds=call.visit.seconds)
        call.on_close = self._close
        try:
            self._response = await self._upstream.post(self._path, self._fields)
        except APIError:
            # As with a request that we refuse ourselves, nothing is billed.
            call.visit.work = None
            raise
        return self._response

    async def _keep_within_limits(self) -> None:
        key, asked = self._call.account.key, self._asked
        if key.budget is None and not key.tpm:
            return
        prompt, given = await self._prompt(), self._fields.get("prompt")
        is_many = isinstance(given, list) and given and not isinstance(given[0], int)
        choices = asked.n * (len(given or []) if is_many else 1) if self._task == "generate" else 0
        context = self._target.resident.settings.context or DEFAULT_CONTEXT
        most = prompt + choices * (asked.max_completion_tokens or asked.max_tokens or context)
        granted = await self._call.ticket.reserve(prompt, prompt + choices, most)
        if granted < most:
            names = self._fields.keys() & {"max_tokens", "max_completion_tokens"} or {"max_tokens"}
            self._fields |= dict.fromkeys(names, (granted - prompt) // choices)

    async def _pass_through(self, first: Json, rest: AsyncIterator[Json]) -> AsyncIterator[Json]:
        """From the last `finish_reason` on, chunks wait for the ledger."""
        chunk: Json | None = first
        held, started, finished = list[Json](), set[str](), set[str]()
        try:
            while chunk is not None:
                for choice in self._note(chunk):
                    started.add(index := str(choice.get("index")))
                    finished |= {index} if choice.get("finish_reason") else set()
                if chunk.get("choices") or not chunk.get("usage"):
                    held.append(self._renamed(chunk) | {"usage": None})
                if started != finished or len(finished) < self._asked.n:
                    while held:
                        yield held.pop(0)
                last, chunk = chunk, await anext(rest, None)
            if not finished or started != finished:
                raise broken(self._upstream.name, "ended its stream before the reply was whole")
        except APIError:
            await self._count()
            with suppress(APIError):
                await self._call.settle("failed")
            raise
        await self._count()
        await self._call.settle()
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
        given = body.get("choices")
        choices = (
            [each for each in given if isinstance(each, dict)] if isinstance(given, list) else []
        )
        self._written += map(text_of, choices)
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
        if self._is_counted:
            return
        work, read = self._call.work, self._reported
        if self._response is not None:
            # One that is not read to its end is closed, which is what stops the upstream.
            self._response.release()
        if read is None:
            written = await estimate("".join(self._written))
            work.usage, work.is_estimated = Usage(await self._prompt(), 0, written), True
        else:
            cached = read.input_tokens_details.cached_tokens
            work.usage = Usage(read.input_tokens, cached, read.output_tokens)
            work.reasoning_tokens = read.output_tokens_details.reasoning_tokens
        work.usage.generation_seconds = self._call.visit.seconds - work.lead_seconds
        self._call.ticket.count_written(work.usage.completion_tokens)
        self._is_counted = True

    async def _close(self) -> None:
        if self._call.visit.work:
            await self._count()

    async def _prompt(self) -> int:
        if self._prompt_tokens is None:
            self._prompt_tokens = await estimate(
                [self._fields.get(name) for name in _PROMPT_FIELDS]
            )
        return self._prompt_tokens

    def _estimated_usage(self) -> Json:
        usage = self._call.work.usage
        read, written = usage.prompt_tokens, usage.completion_tokens
        counts = {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
        }
        return counts | {"estimated": True}

    def _renamed(self, body: Json) -> Json:
        return body | {"model": self._asked.model}
