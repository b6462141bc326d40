"""Hearthgate against llama-server deep in a context, and on a hybrid, with random weights.

    python -m benchmarks.depth deep hybrid --llama-server PATH --vocabulary GGUF --folder FOLDER

`deep` is one layer with Llama 3's attention, so that reading 16,000 tokens takes under a minute.
They are read once, and each round continues them with new text.
"""

import argparse
import random
import shlex
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from gguf import GGMLQuantizationType as Type
from openai import OpenAI

from backends.system.files import atomic
from backends.system.hardware import usable_cores
from benchmarks import peers
from benchmarks.agent_models import for_agents
from benchmarks.random_gguf import Design, write_random
from benchmarks.random_hybrid import write_hybrid
from benchmarks.servers import Server, running
from benchmarks.texts import words

DEPTHS = {"deep": 16000, "hybrid": 0}
CACHES = {"deep": ("auto", "mixed", "int8"), "hybrid": ("auto",)}
PROMPT, REPLY = 512, 65


def model_file(name: str, head_size: int, folder: Path, vocabulary: Path) -> Path:
    if name == "hybrid":
        if not (path := folder / "hybrid.gguf").exists():
            with atomic(path) as partial:
                write_hybrid(vocabulary, partial)
    elif not (path := folder / f"deep-{head_size}.gguf").exists():
        with TemporaryDirectory() as scratch:
            short = Path(scratch, path.name)
            write_random(short, Design("llama", 1, head_size, 8, 8192), Type.Q4_K, vocabulary)
            for_agents(short, None, folder)
    return path


@contextmanager
def servers(name: str, path: Path, llama_server: str) -> Iterator[list[Server]]:
    """Ours with each kind of cache, and then llama-server with flash attention and without."""
    context = DEPTHS[name] + 2048
    command = f"{shlex.quote(llama_server)} -m {{model}} --host 127.0.0.1 --port {{port}}"
    command += f" -t {usable_cores()} -c {context} -np 1 --cache-ram 0 --ctx-checkpoints 0"
    settings = {"source": str(path), "context": context, "lookup": False}
    with ExitStack() as stack:
        chosen = {}
        for kind in CACHES[name]:
            folder = Path(stack.enter_context(TemporaryDirectory()))
            chosen[kind] = peers.ours_with(folder, model=settings | {"kv_cache": kind})
        for flash in ("on", "off"):
            chosen[f"llama-server -fa {flash}"] = peers.Peer(f"{command} -fa {flash}")
        yield [stack.enter_context(running(each, chosen[each], str(path))) for each in chosen]


def rates(server: Server, prompt: str, new: int) -> tuple[float, float]:
    """Tokens a second, in reading the prompt's `new` last ones and in writing a reply."""
    with OpenAI(base_url=server.base_url, api_key="any", max_retries=0) as api:
        start, arrivals, usage = time.perf_counter(), [], None
        chunks = api.completions.create(
            model=server.model,
            prompt=prompt,
            max_tokens=REPLY,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
            extra_body=server.peer.full_length,
        )
        for chunk in chunks:
            arrivals.append(time.perf_counter())
            usage = chunk.usage or usage
    assert usage
    read = usage.prompt_tokens - getattr(usage.prompt_tokens_details, "cached_tokens", 0)
    if usage.completion_tokens != REPLY or not 0.95 < read / new < 1.05:
        raise SystemExit(f"{server.name} read {read} tokens and wrote {usage.completion_tokens}")
    return read / (arrivals[0] - start), (REPLY - 1) / (arrivals[-1] - arrivals[0])


def compare(name: str, sides: list[Server], rounds: int) -> None:
    opening = words(random.Random(name), DEPTHS[name])
    # Indexed by round, server and task. The first round reads the opening, and only warms up.
    results = np.zeros((rounds + 1, len(sides), 2))
    for number in range(rounds + 1):
        prompt = f"{opening} {words(random.Random(number), PROMPT)}".lstrip()
        for at, server in enumerate(sides):
            results[number, at] = rates(server, prompt, PROMPT + (0 if number else DEPTHS[name]))
    medians, ours = np.median(results[1:], 0), len(CACHES[name])
    best = ours + medians[ours:].argmax(0)
    for at, server in enumerate(sides):
        ratios = (results[1:, at, task] / results[1:, best[task], task] for task in range(2))
        gains = " | ".join(f"{statistics.median(each):.2f}" for each in ratios)
        print(f"| {name} | {server.name} | {medians[at, 0]:.0f} | {medians[at, 1]:.1f} | {gains} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=list(DEPTHS))
    parser.add_argument("--llama-server", required=True)
    parser.add_argument(
        "--vocabulary", type=Path, required=True, help="a GGUF file to take it from"
    )
    parser.add_argument("--folder", type=Path, required=True, help="where the models are kept")
    parser.add_argument("--head-size", type=int, default=128, help="for `deep`")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    print("| Model | Server | Prompt, tokens/s | One stream, tokens/s | Prompt, x | Stream, x |")
    print("|---|---|---|---|---|---|")
    for name in given.models:
        path = model_file(name, given.head_size, given.folder, given.vocabulary)
        with servers(name, path, given.llama_server) as sides:
            compare(name, sides, given.rounds)


if __name__ == "__main__":
    main()
