"""The share of a step that is not libllama's forward pass, and the share of memory's speed reached.

python -m benchmarks.steps
"""

import argparse
import random
import statistics
import threading
import time
from typing import Any
from unittest.mock import patch

import numpy as np

from backends.base import Generate, Sampling
from backends.engine.runtime import Engine
from backends.llamacpp.library import lib
from backends.process import wire
from backends.process.loading import load_engines
from backends.spec import ModelSpec
from backends.system.hardware import usable_cores
from benchmarks.texts import words
from gateway.settings import ServerSettings

_BUFFER_BYTES = 2**29


def read_speed() -> float:
    """Bytes a second, with every core reading a buffer far larger than its caches."""
    buffers = [np.ones(_BUFFER_BYTES // 4, np.int32) for _ in range(usable_cores())]
    times = []
    for _ in range(7):
        threads = [threading.Thread(target=buffer.max) for buffer in buffers]
        start = time.perf_counter()
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        times.append(time.perf_counter() - start)
    return len(buffers) * _BUFFER_BYTES / min(times)


def time_steps(engine: Engine, streams: int, rng: random.Random) -> tuple[float, float]:
    """The mean seconds of a step that only writes, and of the forward pass within it."""
    forward, passes, steps = lib.llama_process, [], []

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        status = forward(*arguments)
        passes.append(time.perf_counter() - start)
        return status

    for job in range(streams):
        text = f"{words(rng, 8)}. Write a long story about this.\n\nOnce upon a time"
        prompt, sampling = engine.tokenizer.encode(text, True), Sampling(0.8, 0.95)
        engine.add(job, Generate([prompt], sampling, max_tokens=64, ignore_eos=True), 0.0)
    with patch.object(lib, "llama_process", timed):
        while engine.busy:
            start = time.perf_counter()
            wire.frame(wire.Report(engine.step()))
            steps.append(time.perf_counter() - start)
    return statistics.mean(steps[2:]), statistics.mean(passes[2:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    spec = ModelSpec(source=arguments.model, backend="llama")
    [engine] = load_engines(spec, ServerSettings().home)
    limit, rng = read_speed(), random.Random(0)
    print(f"Memory is read at {limit / 1e9:.1f} GB/s.\n")
    print("| Streams | Step, ms | Outside the forward pass | Weights read, GB/s | Of the limit |")
    print("|---|---|---|---|---|")
    for streams in (1, 16):
        rounds = [time_steps(engine, streams, rng) for _ in range(arguments.rounds)]
        step = statistics.median(whole for whole, _ in rounds)
        outside = statistics.median(1 - inside / whole for whole, inside in rounds)
        speed = engine.info.size_bytes / step
        figures = f"{step * 1e3:.1f} | {outside:.1%} | {speed / 1e9:.1f} | {speed / limit:.0%}"
        print(f"| {streams} | {figures} |")


if __name__ == "__main__":
    main()
