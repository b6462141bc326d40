"""Times the engine beside `transformers.generate` on random weights.

    python -m benchmarks.against_generate

It needs only torch, transformers, triton and numpy, and downloads nothing.
"""

import argparse
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from backends.base import Generate, Sampling
from backends.engine.generation import GenerationEngine
from benchmarks.random_models import SHAPES, engine_for, random_model

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PROMPT_TOKENS, REPLY_TOKENS = 128, 128
SAMPLING = Sampling(temperature=0.8, top_k=50, top_p=0.95)


@dataclass(frozen=True)
class Case:
    name: str
    prompts: list[list[int]]
    lengths: list[int]
    # Only decode steps are timed: the same prompts with one token of reply are subtracted.
    decode_only: bool


def cases(streams: list[int], vocabulary: int) -> list[Case]:
    random = np.random.default_rng(0)

    def prompts(lengths: Any) -> list[list[int]]:
        return [random.integers(1, vocabulary, length).tolist() for length in lengths]

    even = [
        Case(f"{n} at once", prompts([PROMPT_TOKENS] * n), [REPLY_TOKENS] * n, True)
        for n in streams
    ]
    prompt_lengths, reply_lengths = random.integers(16, 512, (2, max(streams)))
    mixed = f"{max(streams)} mixed requests"
    return [*even, Case(mixed, prompts(prompt_lengths), reply_lengths.tolist(), False)]


def timed(work: Callable[[], object]) -> float:
    synchronize: Callable[[], None] = (
        torch.cuda.synchronize if DEVICE.type == "cuda" else lambda: None
    )
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def run_generate(model: Any, prompts: list[list[int]], lengths: list[int]) -> None:
    """One padded batch, which runs until its longest reply is done."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(each)) + each for each in prompts], device=DEVICE)
    settings = {name: getattr(SAMPLING, name) for name in ("temperature", "top_k", "top_p")}
    model.generate(
        ids, attention_mask=ids != 0, max_new_tokens=max(lengths), do_sample=True, **settings
    )


def run_engine(engine: GenerationEngine, prompts: list[list[int]], lengths: list[int]) -> None:
    # No prompt may find itself cached by an earlier run.
    while engine.scheduler.cache.evict():
        pass
    for job, (prompt, length) in enumerate(zip(prompts, lengths, strict=True)):
        engine.add(job, Generate([prompt], SAMPLING, max_tokens=length, stream=False), 0.0)
    while engine.busy:
        for event in engine.step():
            if event.error:
                raise SystemExit(event.error)


def tokens_per_second(run: Callable[..., None], subject: Any, case: Case) -> float:
    count = len(case.prompts)
    run(subject, case.prompts, [2] * count)
    seconds = timed(lambda: run(subject, case.prompts, case.lengths))
    if not case.decode_only:
        return sum(case.lengths) / seconds
    prefill = timed(lambda: run(subject, case.prompts, [1] * count))
    return (sum(case.lengths) - count) / (seconds - prefill)


def measure(shape: str, streams: list[int]) -> None:
    model = random_model(shape, DEVICE)
    # A step reads every weight once, except the rows of an input table that is not the output's.
    unread = 0 if model.config.tie_word_embeddings else model.get_input_embeddings().weight.nbytes
    step_bytes = sum(each.nbytes for each in model.parameters()) - unread
    work = cases(streams, model.config.vocab_size)
    theirs = [tokens_per_second(run_generate, model, case) for case in work]
    engine, path = engine_for(model, max(streams))
    for case, baseline in zip(work, theirs, strict=True):
        ours = tokens_per_second(run_engine, engine, case)
        read = f"{step_bytes * ours / len(case.prompts) / 1e9:.1f}" if case.decode_only else ""
        cells = [
            shape,
            case.name,
            path,
            f"{ours:.0f}",
            read,
            f"{baseline:.0f}",
            f"{ours / baseline:.2f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def read_bandwidth() -> float:
    data = torch.ones(2**28 if DEVICE.type == "cuda" else 2**25, device=DEVICE)
    return data.nbytes / min(timed(data.sum) for _ in range(10)) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["1B", "8B"])
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 32, 256])
    arguments = parser.parse_args()
    logging.basicConfig()
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "no GPU: on the CPU"
    print(f"{name}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"Measured read bandwidth: {read_bandwidth():.0f} GB/s\n")
    print(
        "| Shape | Load | Path | Tokens/s | Weights read, GB/s | `generate` tokens/s | Speed-up |"
    )
    print("|---|---|---|---|---|---|---|")
    for shape in arguments.shapes:
        measure(shape, arguments.streams)


if __name__ == "__main__":
    main()
