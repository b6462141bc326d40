"""Times one round of one workload through the official SDK."""

import asyncio
import statistics
import time
from dataclasses import dataclass

from openai import AsyncOpenAI

from benchmarks.servers import Server
from benchmarks.workloads import Body, Workload


@dataclass(frozen=True)
class Result:
    seconds: float
    # The median over requests. For a reply that is not streamed, its whole time.
    first_token_seconds: float
    # Written tokens, or for embeddings read ones, as the server counts them.
    tokens: int


async def measure(server: Server, workload: Workload, bodies: list[Body], stream: bool) -> Result:
    pending = iter(bodies)
    replies: list[tuple[float, int]] = []

    async def client(api: AsyncOpenAI) -> None:
        for body in pending:
            request = body | {"model": server.model}
            if not workload.embeds and "response_format" not in body:
                request["extra_body"] = server.peer.full_length
            if workload.embeds:
                replies.append(await _embed(api, request))
            else:
                replies.append(await (_stream if stream else _chat)(api, request))

    async with AsyncOpenAI(base_url=server.base_url, api_key="any", max_retries=0) as api:
        start = time.perf_counter()
        await asyncio.gather(*(client(api) for _ in range(workload.clients)))
        seconds = time.perf_counter() - start
    waits, tokens = zip(*replies, strict=True)
    return Result(seconds, statistics.median(waits), sum(tokens))


async def _embed(api: AsyncOpenAI, request: Body) -> tuple[float, int]:
    start = time.perf_counter()
    reply = await api.embeddings.create(**request)
    return time.perf_counter() - start, reply.usage.prompt_tokens


async def _chat(api: AsyncOpenAI, request: Body) -> tuple[float, int]:
    start = time.perf_counter()
    reply = await api.chat.completions.create(**request)
    return time.perf_counter() - start, reply.usage.completion_tokens if reply.usage else 0


async def _stream(api: AsyncOpenAI, request: Body) -> tuple[float, int]:
    start, first, tokens = time.perf_counter(), None, 0
    request = request | {"stream_options": {"include_usage": True}}
    async for chunk in await api.chat.completions.create(**request, stream=True):
        if first is None and any(choice.delta.content for choice in chunk.choices):
            first = time.perf_counter()
        tokens = chunk.usage.completion_tokens if chunk.usage else tokens
    return (first or time.perf_counter()) - start, tokens
