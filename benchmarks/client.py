"""Times one round of one workload through the official SDK."""

import asyncio
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from openai import AsyncOpenAI

from benchmarks.servers import Server, running
from benchmarks.workloads import Body, Workload


@dataclass(frozen=True)
class Result:
    seconds: float
    # The median over requests. For a reply that is not streamed, its whole time.
    first_token_seconds: float
    # Written tokens, or for embeddings read ones, as the server counts them.
    tokens: int


class _Reply(NamedTuple):
    wait: float
    tokens: int
    text: str = ""


async def measure(server: Server, workload: Workload, bodies: list[Body], stream: bool) -> Result:
    bodies = [_addressed(body, server, workload) for body in bodies]
    async with AsyncOpenAI(base_url=server.base_url, api_key=server.peer.key, max_retries=0) as api:
        if workload.kind == "interruption":
            return await _interrupt(api, *bodies)
        if workload.kind == "start":
            return await _start(server, api, bodies[0])
        return await _work(api, workload, bodies, stream)


def _addressed(body: Body, server: Server, workload: Workload) -> Body:
    is_free = not workload.embeds and "response_format" not in body
    return body | {"model": server.model, "extra_body": server.peer.full_length if is_free else {}}


async def _work(api: AsyncOpenAI, workload: Workload, bodies: list[Body], stream: bool) -> Result:
    pending = iter(bodies)
    replies: list[_Reply] = []
    send = partial(_embed if workload.embeds else _stream if stream else _chat, api)

    async def converse(body: Body) -> None:
        history = []
        for question in body["messages"]:
            history.append(question)
            replies.append(reply := await send(body | {"messages": history}))
            history.append({"role": "assistant", "content": reply.text})

    async def client() -> None:
        for body in pending:
            if workload.kind == "conversations":
                await converse(body)
            else:
                replies.append(await send(body))

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(workload.clients)))
    seconds, wait = time.perf_counter() - start, statistics.median(each.wait for each in replies)
    return Result(seconds, wait, sum(each.tokens for each in replies))


async def _interrupt(api: AsyncOpenAI, long: Body, *streams: Body) -> Result:
    """The longest gap in any of the streams, while the long prompt is read."""
    arrivals: list[list[float]] = [[] for _ in streams]
    readers = [
        asyncio.create_task(_stream(api, body, times.append))
        for body, times in zip(streams, arrivals, strict=True)
    ]
    while not all(arrivals):
        await asyncio.sleep(0.1)
    reply = await _stream(api, long)
    ended = time.perf_counter()
    for reader in readers:
        reader.cancel()
    await asyncio.gather(*readers, return_exceptions=True)
    gaps = [after - before for times in arrivals for before, after in pairwise([*times, ended])]
    return Result(max(gaps, default=0), reply.wait, sum(map(len, arrivals)))


async def _start(server: Server, api: AsyncOpenAI, body: Body) -> Result:
    """Starts a second copy of the server, whose files the first has brought into memory."""
    start = time.perf_counter()
    with running(server.name, server.peer, server.model) as fresh:
        reply = await _stream(api.with_options(base_url=fresh.base_url), body)
        return Result(time.perf_counter() - start, reply.wait, reply.tokens)


async def _embed(api: AsyncOpenAI, request: Body) -> _Reply:
    start = time.perf_counter()
    reply = await api.embeddings.create(**request)
    return _Reply(time.perf_counter() - start, reply.usage.prompt_tokens)


async def _chat(api: AsyncOpenAI, request: Body) -> _Reply:
    start = time.perf_counter()
    reply = await api.chat.completions.create(**request)
    tokens = reply.usage.completion_tokens if reply.usage else 0
    return _Reply(time.perf_counter() - start, tokens, reply.choices[0].message.content or "")


async def _stream(
    api: AsyncOpenAI, request: Body, on_text: Callable[[float], None] = lambda _: None
) -> _Reply:
    start, first, tokens, text = time.perf_counter(), None, 0, ""
    request = request | {"stream_options": {"include_usage": True}}
    async with await api.chat.completions.create(**request, stream=True) as chunks:
        async for chunk in chunks:
            if piece := "".join(choice.delta.content or "" for choice in chunk.choices):
                on_text(now := time.perf_counter())
                first, text = first or now, text + piece
            tokens = chunk.usage.completion_tokens if chunk.usage else tokens
    return _Reply((first or time.perf_counter()) - start, tokens, text)
