"""Times one round of one workload through the official SDK."""

import asyncio
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from openai import AsyncOpenAI
from openai.types.chat.chat_completion_chunk import ChoiceDelta

from benchmarks.agent_traffic import RESTART
from benchmarks.servers import Server, running
from benchmarks.texts import Body
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Result:
    seconds: float
    # The median over requests. For a reply that is not streamed, its whole time.
    # For an agent, that of the first request after the restart.
    first_token_seconds: float
    # Written tokens, or for embeddings and an agent read ones, as the server counts them.
    tokens: int


class _Reply(NamedTuple):
    wait: float
    tokens: int
    text: str = ""
    # Those of the prompt's tokens that were not cached.
    read: int = 0


async def measure(server: Server, workload: Workload, bodies: list[Body], stream: bool) -> Result:
    bodies = [_addressed(body, server, workload) for body in bodies]
    async with AsyncOpenAI(base_url=server.base_url, api_key=server.peer.key, max_retries=0) as api:
        if workload.kind == "interruption":
            return await _interrupt(api, *bodies)
        if workload.kind == "start":
            return await _start(server, api, bodies[0])
        if workload.kind == "agent":
            return await _sit(server, api, bodies)
        return await _work(api, workload, bodies, stream)


def _addressed(body: Body, server: Server, workload: Workload) -> Body:
    # llama-server cannot be made to write on under a grammar.
    is_free = not (workload.embeds or body.keys() & {"response_format", "tools"})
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


async def _sit(server: Server, api: AsyncOpenAI, bodies: list[Body]) -> Result:
    """On a second copy of the server. Its stop and its second start are part of the time."""
    restart = next(at for at, body in enumerate(bodies) if RESTART.keys() <= body.keys())
    with running(server.name, server.peer, server.model) as first:
        start, api = time.perf_counter(), api.with_options(base_url=first.base_url, timeout=3600)
        before = [await _stream(api, body) for body in bodies[:restart]]
        first.move_slots("save")
    with running(server.name, server.peer, server.model) as second:
        ready, api = time.perf_counter(), api.with_options(base_url=second.base_url)
        second.move_slots("restore")
        restoring = time.perf_counter() - ready
        after = [await _stream(api, body) for body in bodies[restart + 1 :]]
        replies = before + after
        print(f"{server.name} wrote {sum(r.tokens for r in replies)} tokens", file=sys.stderr)
        read = sum(each.read for each in replies)
        return Result(time.perf_counter() - start, restoring + after[0].wait, read)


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
    start, first, text, tokens, read = time.perf_counter(), None, "", 0, 0
    request = request | {"stream_options": {"include_usage": True}}
    async with await api.chat.completions.create(**request, stream=True) as chunks:
        async for chunk in chunks:
            if piece := "".join(_text_of(choice.delta) for choice in chunk.choices):
                on_text(now := time.perf_counter())
                first, text = first or now, text + piece
            if usage := chunk.usage:
                cached = getattr(usage.prompt_tokens_details, "cached_tokens", 0)
                tokens, read = usage.completion_tokens, usage.prompt_tokens - cached
    return _Reply((first or time.perf_counter()) - start, tokens, text, read)


def _text_of(delta: ChoiceDelta) -> str:
    return delta.content or getattr(delta, "reasoning_content", None) or ""
