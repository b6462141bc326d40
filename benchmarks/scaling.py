"""Replicas, their routing, an upstream's cost, and a batch beside live clients.

python -m benchmarks.scaling [replicas] [routing] [upstream] [batch]
"""

import argparse
import asyncio
import json
import os
import random
import shlex
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from openai import AsyncOpenAI, OpenAI

from benchmarks.client import measure
from benchmarks.gateway import ROOT, latencies
from benchmarks.peers import OURS, Peer, ours_with, program
from benchmarks.servers import Server, running
from benchmarks.texts import Body, words
from benchmarks.workloads import WORKLOADS, Workload, chat


def start(stack: ExitStack, name: str = "model", **settings: Any) -> Server:
    """Each has a home of its own, and so a ledger of its own."""
    home = Path(stack.enter_context(TemporaryDirectory()))
    os.environ["HEARTHGATE_HOME"] = str(home)
    return stack.enter_context(running(OURS, ours_with(home, **{name: settings}), name))


def seconds_of(server: Server, workload: Workload, bodies: list[Body]) -> float:
    return asyncio.run(measure(server, workload, bodies, stream=False)).seconds


def replicas(stack: ExitStack, model: str, rounds: int) -> None:
    shapes = [(1, 1), (2, 1), (1, 2)]
    servers = [start(stack, source=model, replicas=n, threads=threads) for n, threads in shapes]
    workload, times = Workload(32, lambda rng: [chat(rng, 64) for _ in range(32)]), []
    for number in range(rounds):
        bodies = workload.requests(random.Random(number))
        times.append([seconds_of(server, workload, bodies) for server in servers])
    for at, (count, threads) in enumerate(shapes):
        rate = 32 * 64 / statistics.median(each[at] for each in times)
        gain = statistics.median(each[0] / each[at] for each in times)
        print(f"{count} replicas of {threads} threads: {rate:.0f} tokens/s, {gain:.2f} times")


def routing(stack: ExitStack, model: str, rounds: int) -> None:
    """Four clients send 32 chats, in any order, behind eight system prompts of 300 tokens."""

    async def run(server: Server, bodies: list[Body]) -> tuple[float, float]:
        places, began = asyncio.Semaphore(4), time.perf_counter()

        async def ask(body: Body) -> Any:
            async with places:
                return (await api.chat.completions.create(model="model", **body)).usage

        async with AsyncOpenAI(base_url=server.base_url, api_key="any") as api:
            usages = await asyncio.gather(*map(ask, bodies))
        cached = sum(each.prompt_tokens_details.cached_tokens for each in usages)
        return cached / sum(each.prompt_tokens for each in usages), time.perf_counter() - began

    ways = ("prefix", "round_robin")
    servers = [start(stack, source=model, replicas=2, threads=1, routing=way) for way in ways]
    results = []
    for rng in map(random.Random, range(rounds)):
        bodies = [chat(rng, 8, system) for system in [words(rng, 300) for _ in range(8)] * 4]
        rng.shuffle(bodies)
        results.append([asyncio.run(run(server, bodies)) for server in servers])
    for at, way in enumerate(ways):
        hits, seconds = (statistics.median(each[at][i] for each in results) for i in (0, 1))
        print(f"{way}: {hits:.0%} of prompt tokens cached, {seconds:.1f} s")


def upstream(stack: ExitStack, model: str, rounds: int) -> None:
    """Behind it is a server with one fixed reply, or a Hearthgate whose backend answers at once."""
    plugins = ROOT / "tests" / "support" / "plugins"
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, (plugins, ROOT)))
    fixed = Peer(shlex.join([sys.executable, "-m", "benchmarks.fixed_reply", "{port}"]))
    backs = {
        "a fixed reply": stack.enter_context(running("fixed", fixed, "")),
        "a Hearthgate": start(stack, "instant", source="a/b", backend="instant"),
    }
    for name, back in backs.items():
        front = start(stack, "instant", source="instant", backend="openai", base_url=back.base_url)
        pairs = [(_median_ms(back), _median_ms(front)) for _ in range(rounds)]
        direct = statistics.median(alone for alone, _ in pairs)
        added = statistics.median(through - alone for alone, through in pairs)
        print(f"from {name}: {direct:.2f} ms direct, and {added:.2f} ms more through a gateway")


def _median_ms(server: Server) -> float:
    return statistics.median(asyncio.run(latencies(server, "any", 1))) * 1e3


def batch(stack: ExitStack, model: str, rounds: int) -> None:
    """96 chats of 32 tokens. A batch is timed from its upload until its results are read."""
    server, ratios = start(stack, source=model), []
    client = OpenAI(base_url=server.base_url, api_key="any")
    for rng in map(random.Random, range(rounds)):
        live = seconds_of(server, WORKLOADS["concurrent"], [chat(rng, 32) for _ in range(96)])
        bodies = [chat(rng, 32) | {"model": "model", "ignore_eos": True} for _ in range(96)]
        ratios.append(live / (taken := _time_batch(client, bodies)))
        print(f"16 live clients: {live:.1f} s; a batch: {taken:.1f} s")
    print(f"the batch is {statistics.median(ratios):.2f} times as fast")


def _time_batch(client: OpenAI, bodies: list[Body]) -> float:
    lines = [json.dumps({"custom_id": str(at), "body": body}) for at, body in enumerate(bodies)]
    began = time.perf_counter()
    file = client.files.create(file="\n".join(lines).encode(), purpose="batch")
    made = client.batches.create(
        input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
    )
    while not (made := client.batches.retrieve(made.id)).completed_at:
        time.sleep(0.25)
    if client.files.content(made.output_file_id or "").text.count("\n") != len(bodies):
        raise SystemExit("some of the batch's lines failed")
    return time.perf_counter() - began


def main() -> None:
    parts = {each.__name__: each for each in (replicas, routing, upstream, batch)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    file = subprocess.check_output([program(OURS), "pull", arguments.model], text=True).strip()
    for name in arguments.parts:
        with ExitStack() as stack:
            parts[name](stack, file, arguments.rounds)


if __name__ == "__main__":
    main()
