"""A chat stream beside a client that embeds without pause, with the cores shared and not.

python -m benchmarks.two_models --backend llama
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from openai import OpenAI

from backends.system.hardware import usable_cores
from benchmarks.servers import configured
from benchmarks.workloads import WORKLOADS

SECONDS, ROUNDS = 5, 3
Work = Callable[[OpenAI], int]


def chat(client: OpenAI) -> int:
    reply = client.completions.create(
        model="chat", prompt="Once", max_tokens=32, extra_body={"ignore_eos": True}
    )
    return reply.usage.completion_tokens if reply.usage else 0


def embed(client: OpenAI) -> int:
    texts = WORKLOADS["embeddings"].requests(random.Random())[0]["input"][:16]
    return client.embeddings.create(model="embed", input=texts).usage.prompt_tokens


def rates(client: OpenAI, *works: Work) -> list[float]:
    def rate(work: Work) -> float:
        start, tokens = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < SECONDS:
            tokens += work(client)
        return tokens / seconds

    with ThreadPoolExecutor(len(works)) as threads:
        return list(threads.map(rate, works))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="llama")
    common = {"backend": parser.parse_args().backend, "lookup": False}
    print("| Cores | Chat alone, tokens/s | Embeddings alone | Chat beside | Embeddings beside |")
    print("|---|---|---|---|---|")
    for label, own in (("shared", {}), ("each takes all", {"threads": usable_cores()})):
        with configured(
            chat=common | own | {"source": "HuggingFaceTB/SmolLM2-135M-Instruct"},
            embed=common | own | {"source": "sentence-transformers/all-MiniLM-L6-v2"},
        ) as client:
            rounds = [
                [*rates(client, chat), *rates(client, embed), *rates(client, chat, embed)]
                for _ in range(ROUNDS)
            ]
        cells = (f"{statistics.median(column):.0f}" for column in zip(*rounds, strict=True))
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
