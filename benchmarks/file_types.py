"""Hearthgate against llama-server on each type of weights, with files of random blocks.

    python -m benchmarks.file_types --llama-server PATH --vocabulary SmolLM2-135M-Instruct.gguf

The files have SmolLM2-1.7B's shape. `mixture` is 2 GB of experts at Q4_K.
"""

import argparse
import asyncio
import random
import shlex
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from gguf import GGMLQuantizationType as Type
from openai import AsyncOpenAI

from backends.system.files import atomic
from backends.system.hardware import usable_cores
from benchmarks import peers
from benchmarks.random_gguf import MIXTURE, SMOLLM2, write_random
from benchmarks.servers import Server, running
from benchmarks.steps import read_speed
from benchmarks.texts import words

FILES = ("Q4_0", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "IQ4_XS", "IQ4_NL", "MXFP4", "mixture")
CONTEXT = 4096


class Task(NamedTuple):
    clients: int
    words: int
    tokens: int
    # llama-server's defaults have four slots, and so are its better setting only for one client.
    peer: str = "llama-server"


TASKS = {
    "Prompt": Task(1, 256, 1),
    "One stream": Task(1, 1, 24),
    "16 streams": Task(16, 1, 16, "llama-server -np 16"),
}


def model_file(name: str, folder: Path, vocabulary: Path) -> Path:
    if not (path := folder / f"{name}.gguf").exists():
        design, kind = (MIXTURE, Type.Q4_K) if name == "mixture" else (SMOLLM2, Type[name])
        with atomic(path) as partial:
            write_random(partial, design, kind, vocabulary)
    return path


@contextmanager
def servers(path: Path, llama_server: str) -> Iterator[dict[str, Server]]:
    """Ours and llama-server's two settings, all with a cache of the same size."""
    command = f"{shlex.quote(llama_server)} -m {{model}} --host 127.0.0.1 --port {{port}}"
    command += f" -t {usable_cores()} -c {CONTEXT} --cache-ram 0"
    settings = {"source": str(path), "context": CONTEXT, "cache_tokens": CONTEXT, "lookup": False}
    with TemporaryDirectory() as folder, ExitStack() as stack:
        chosen = {
            peers.OURS: peers.ours_with(Path(folder), model=settings),
            "llama-server": peers.Peer(command),
            "llama-server -np 16": peers.Peer(f"{command} -np 16"),
        }
        yield {name: stack.enter_context(running(name, chosen[name], str(path))) for name in chosen}


async def seconds_for(server: Server, task: Task, seed: str) -> float:
    rng = random.Random(seed)
    async with AsyncOpenAI(base_url=server.base_url, api_key="any", max_retries=0) as api:
        requests = [
            api.completions.create(
                model=server.model,
                prompt=words(rng, task.words),
                max_tokens=task.tokens,
                temperature=0.8,
                extra_body=server.peer.full_length,
            )
            for _ in range(task.clients)
        ]
        start = time.perf_counter()
        replies = await asyncio.gather(*requests)
        seconds = time.perf_counter() - start
    if any(not each.usage or each.usage.completion_tokens != task.tokens for each in replies):
        raise SystemExit(f"{server.name} did not write {task.tokens} tokens")
    return seconds


def compare(ours: Server, theirs: Server, task: Task, rounds: int) -> tuple[float, float]:
    """Our tokens a second, and the median of the rounds' speed-ups. The two take turns."""
    times: dict[str, list[float]] = {ours.name: [], theirs.name: []}
    for number in range(rounds):
        for server in (ours, theirs)[:: -1 if number % 2 else 1]:
            times[server.name].append(asyncio.run(seconds_for(server, task, f"{task} {number}")))
    print(task, times, file=sys.stderr)
    gains = [b / a for a, b in zip(times[ours.name], times[theirs.name], strict=True)]
    tokens = task.clients * max(task.words, task.tokens)
    return tokens / statistics.median(times[ours.name]), statistics.median(gains)


def row(path: Path, llama_server: str, rounds: int) -> str:
    limit = read_speed()
    with servers(path, llama_server) as started:
        for server in started.values():
            asyncio.run(seconds_for(server, Task(1, 16, 2), "warming"))
        ours = started[peers.OURS]
        found = {name: compare(ours, started[t.peer], t, rounds) for name, t in TASKS.items()}
        mine, theirs = (sum(each.peak_megabytes()) for each in (ours, started["llama-server"]))
    cells = [f"{gain:.2f} ({speed:.1f})" for speed, gain in found.values()]
    # A token reads every weight, but only some of a mixture's.
    read = found["One stream"][0] * path.stat().st_size
    cells.append("" if path.stem == "mixture" else f"{read / limit:.0%} of {limit / 1e9:.1f} GB/s")
    return f"| {path.stem} | {' | '.join(cells)} | {mine / theirs:.2f} ({mine:,.0f}) |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", default=FILES, help=f"default: {' '.join(FILES)}")
    parser.add_argument("--llama-server", metavar="PATH", required=True)
    parser.add_argument("--vocabulary", type=Path, required=True, help="any GGUF with a tokenizer")
    parser.add_argument("--folder", type=Path, help="keeps the files, which take 12 GB in all")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print("Our speed-up (and tokens/s), and our peak memory as a multiple of theirs (and MB).\n")
    print(f"| File | {' | '.join(TASKS)} | Bandwidth used by one stream | Peak memory |")
    print("|---|---|---|---|---|---|")
    for name in arguments.files:
        with TemporaryDirectory() as folder:
            path = model_file(name, arguments.folder or Path(folder), arguments.vocabulary)
            print(row(path, arguments.llama_server, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
