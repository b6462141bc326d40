"""One part of `benchmarks.gpu`: its heading, or the rows of the table for one kind of weights."""

import asyncio
import logging
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

PROMPT_TOKENS = REPLY_TOKENS = 128
SAMPLING = {"temperature": 0.8, "top_k": 50, "top_p": 0.95}
# So many times the streams are sent, so that most of the time has prompts beside replies.
_WAVES = 4
# Takes prompts, the tokens of each reply and how many run at once. Gives the tokens written.
Send = Callable[[list[list[int]], int, int], int]


def start(shape: str, folder: str) -> None:
    import torch
    import transformers

    from benchmarks.against_generate import DEVICE, read_bandwidth
    from benchmarks.random_models import save_random_model

    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "no GPU: on the CPU"
    print(f"{name}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"Measured read bandwidth: {read_bandwidth():.0f} GB/s\n")
    if folder:
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        save_random_model(shape, DEVICE, Path(folder, "model"))
    print("| Shape | Weights | Load | Through | Path | Tokens/s |\n|---|---|---|---|---|---|")


@contextmanager
def in_process(shape: str, weights: str, streams: int) -> Iterator[tuple[Send, str]]:
    from backends.base import Generate, Sampling
    from benchmarks.against_generate import DEVICE
    from benchmarks.random_models import engine_for, quantize_randomly, random_model

    model = random_model(shape, DEVICE)
    if weights == "bfloat16":
        model = model.bfloat16()
    else:
        quantize_randomly(model, weights)
    engine, path = engine_for(model, streams)
    sampling = Sampling(**dict[str, Any](SAMPLING))

    def send(prompts: list[list[int]], length: int, _: int) -> int:
        """The engine itself keeps the others waiting."""
        for job, prompt in enumerate(prompts):
            engine.add(job, Generate([prompt], sampling, max_tokens=length, stream=False), 0.0)
        written = 0
        while engine.busy:
            for event in engine.step():
                if event.error:
                    raise SystemExit(event.error)
                written += event.usage.completion_tokens if event.done else 0
        return written

    yield send, path


@contextmanager
def over_http(folder: Path, weights: str, streams: int) -> Iterator[tuple[Send, str]]:
    from benchmarks.peers import OURS, ours_with
    from benchmarks.servers import running

    settings: dict[str, Any] = {"source": str(folder / "model"), "max_running": streams}
    # Random weights repeat nothing that could be guessed, and 320 tokens hold a request.
    settings |= {"draft_tokens": 0, "cache_tokens": max(1024, 320 * streams)}
    settings |= {"backend": "llama" if weights == "gguf" else "torch"}
    if weights == "bfloat16":
        settings["dtype"] = weights
    else:
        settings["quantize"] = "q8_0" if weights == "gguf" else weights
    peer, log = ours_with(folder, random=settings), folder / "log"
    logged = f"exec {peer.command} 2>{shlex.quote(str(log))}"
    home = f"HEARTHGATE_HOME={folder / 'home'}"
    peer = replace(peer, command=shlex.join(["env", home, "sh", "-c", logged]))
    try:
        with running(OURS, peer, "") as server:
            url = f"{server.base_url}/completions"
            path = re.findall(r"attention: (.+)", log.read_text()) or ["llama.cpp, Q8_0"]
            yield (lambda *work: asyncio.run(_post_all(url, *work))), path[0]
    finally:
        for line in re.findall(r"(?im)^.*(?:warning|error).*$", log.read_text()):
            print(line, file=sys.stderr)


async def _post_all(url: str, prompts: list[list[int]], length: int, streams: int) -> int:
    import aiohttp

    pending, counts = iter(prompts), []

    async def client(session: aiohttp.ClientSession) -> None:
        for prompt in pending:
            body = {"model": "random", "prompt": prompt, "max_tokens": length, "ignore_eos": True}
            async with session.post(url, json=body | SAMPLING) as response:
                if not response.ok:
                    raise SystemExit(await response.text())
                counts.append((await response.json())["usage"]["completion_tokens"])

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(client(session) for _ in range(streams)))
    return sum(counts)


def measure(send: Send, streams: int) -> Iterator[tuple[str, float]]:
    random = np.random.default_rng(0)

    def timed(count: int, length: int, at_once: int) -> tuple[int, float]:
        # Each prompt is new, so none is found in the cache.
        prompts, began = random.integers(1, 500, (count, PROMPT_TOKENS)), time.perf_counter()
        return send(prompts.tolist(), length, at_once), time.perf_counter() - began

    # Each first run compiles kernels. A prompt's time is taken off that of one stream.
    timed(1, 8, 1)
    (few, short), (many, long) = timed(1, 1, 1), timed(1, REPLY_TOKENS, 1)
    yield "one stream", (many - few) / (long - short)
    if streams > 1:
        timed(streams, 8, streams)
        tokens, seconds = timed(_WAVES * streams, REPLY_TOKENS, streams)
        yield f"{PROMPT_TOKENS} in and {REPLY_TOKENS} out, {streams} at once", tokens / seconds


def main(part: str, shape: str, most: str, folder: str) -> None:
    logging.basicConfig()
    if part == "start":
        start(shape, folder)
        return
    streams = int(most) if part == "fp8" else 1
    served = over_http(Path(folder), part, streams) if folder else in_process(shape, part, streams)
    with served as (send, path):
        for load, speed in measure(send, streams):
            through = "HTTP" if folder else "the engine"
            print(f"| {shape} | {part} | {load} | {through} | {path} | {speed:.0f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
