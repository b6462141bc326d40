"""Perplexity with each of our instruction sets, against that with ggml's kernels.

The text is Python's own reference manual. Each model is a GGUF file, or a source to convert.

    python -m benchmarks.perplexity HuggingFaceTB/SmolLM2-135M-Instruct:Q4_0
"""

import argparse
import math
from contextlib import closing
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

from backends.engine.draws import Draw
from backends.engine.runtime import Chunk
from backends.llamacpp import loader
from backends.llamacpp.library import kernels
from backends.llamacpp.model import GGUFModel
from backends.llamacpp.runtime import LlamaRuntime
from backends.spec import ModelSpec, default_home

CONTEXT, CHUNK = 256, 64


def losses(spec: ModelSpec, passages: int) -> NDArray[np.float64]:
    """Of every token. The model is loaded anew, since each side packs weights in its own way."""
    texts = sorted({" ".join(text.split()) for text in topics.values()}, key=len, reverse=True)
    found = []
    with closing(GGUFModel(loader.fetch(spec, default_home()))) as model:
        runtime = LlamaRuntime(model, spec, CONTEXT)
        for text in texts[:passages]:
            tokens = model.tokenizer.encode(text, True)
            for start in range(0, CONTEXT, CHUNK):
                logits = runtime.forward([Chunk(0, start, tokens[start : start + CHUNK], CHUNK)])
                draws = [Draw(token=token, logprobs=0) for token in tokens[start + 1 :][:CHUNK]]
                found += [-(each.logprob or 0) for each in runtime.draw(logits, draws) if each]
            runtime.truncate(0, 0)
    return np.array(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--passages", type=int, default=16, help=f"of {CONTEXT} tokens each")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    print(
        f"| Model | ggml | {' | '.join(kernels.usable)} |\n|---|---|{'---|' * len(kernels.usable)}"
    )
    for source in arguments.models:
        spec, found = ModelSpec(source=source, context=CONTEXT, threads=arguments.threads), []
        for instructions in ("off", *kernels.usable):
            with kernels.limited_to(instructions):
                found.append(losses(spec, arguments.passages))
        stock, *ours = found
        cells = [f"{math.exp(stock.mean()):.3f}"]
        for change in (each - stock for each in ours):
            error = change.std() / math.sqrt(len(change))
            cells.append(f"{math.expm1(change.mean()):+.2%} ± {error:.2%}")
        print(f"| {source} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
