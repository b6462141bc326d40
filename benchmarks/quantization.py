"""Size and perplexity of a model with each `quantize`, with an FP8 cache, and of other checkpoints.

    python -m benchmarks.quantization [FOLDER ...]

It computes in float32, on the start of four chapters of Python's own reference manual.
"""

import argparse
import math
import statistics
from pydoc_data.topics import topics
from typing import Any

from backends.engine.draws import Draw
from backends.engine.runtime import Chunk, Engine
from backends.pytorch.loader import load
from backends.spec import TORCH_QUANTS, ModelSpec, default_home

TOKENS = 512
_TOPICS = ("execmodel", "objects", "specialnames", "types")


def perplexity(engine: Engine) -> float:
    losses = []
    for topic in _TOPICS:
        tokens = engine.tokenizer.encode(" ".join(topics[topic].split()), True)[: TOKENS + 1]
        logits = engine.runtime.forward([Chunk(0, 0, tokens[:-1], len(tokens) - 1)])
        draws = [Draw(token=token, logprobs=0) for token in tokens[1:]]
        losses += [-each.logprob for each in engine.runtime.draw(logits, draws)]
        engine.runtime.truncate(0, 0)
    return math.exp(statistics.mean(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("others", nargs="*", help="quantised checkpoints of the same model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int)
    given = parser.parse_args()
    common = {
        "source": given.model,
        "dtype": "float32",
        "context": TOKENS,
        "threads": given.threads,
    }
    cases: list[dict[str, Any]] = [{}, *({"quantize": kind} for kind in TORCH_QUANTS)]
    cases += [{"kv_cache": "fp8"}, {"kv_cache": "int8"}, *({"source": s} for s in given.others)]
    print(
        "| Settings | Type | Bits for each weight of the layers | Perplexity |\n|---|---|---|---|"
    )
    for case in cases:
        engine = load(ModelSpec.model_validate(common | case), default_home())
        matrices = [t for t in engine.info.tensors if len(t.shape) > 1 and ".layers." in t.name]
        bits = 8 * sum(t.size_bytes for t in matrices) / sum(math.prod(t.shape) for t in matrices)
        name = ", ".join(f'`{key} = "{value}"`' for key, value in case.items()) or "None"
        cells = name, engine.info.quantization, f"{bits:.2f}", f"{perplexity(engine):.2f}"
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
