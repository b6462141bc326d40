"""Size, speed and perplexity of each kind of KV cache. The text is Python's own reference manual.

python -m benchmarks.kv_cache --backend llama
"""

import argparse
import math
import statistics
import time
from pydoc_data.topics import topics

import numpy as np

from backends.engine.draws import Draw
from backends.engine.runtime import Chunk, Runtime
from backends.registry import loader_named
from backends.spec import ModelSpec, default_home

KINDS = ("auto", "float16", "mixed", "int8")
CONTEXT, CHUNK, DECODES = 1024, 64, 32
_TOPICS = ("execmodel", "objects", "specialnames", "types")


def read(runtime: Runtime, tokens: list[int]) -> tuple[float, float, float]:
    """The mean loss, tokens/s while reading, and tokens/s for one stream at the end."""
    losses, reading, decoding = [], 0.0, []
    ends = [*range(CHUNK, CONTEXT - DECODES, CHUNK), *range(CONTEXT - DECODES, CONTEXT + 1)]
    for start, end in zip([0, *ends], ends, strict=False):
        began = time.perf_counter()
        logits = runtime.forward([Chunk(0, start, tokens[start:end], end - start)])
        if end - start == 1:
            decoding.append(time.perf_counter() - began)
        else:
            reading += time.perf_counter() - began
        draws = [Draw(token=token, logprobs=0) for token in tokens[start + 1 : end + 1]]
        losses += [-(each.logprob or 0) for each in runtime.draw(logits, draws) if each]
    runtime.truncate(0, 0)
    return statistics.mean(losses), (CONTEXT - DECODES) / reading, 1 / statistics.median(decoding)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend", default="llama")
    arguments = parser.parse_args()
    common = {"source": arguments.model, "context": CONTEXT, "cache_tokens": CONTEXT}
    specs = [ModelSpec.model_validate(common | {"kv_cache": kind}) for kind in KINDS]
    engines = [loader_named(arguments.backend).load(spec, default_home()) for spec in specs]
    texts = [engines[0].tokenizer.encode(" ".join(topics[n].split()), True) for n in _TOPICS]
    texts = [each[: CONTEXT + 1] for each in texts if len(each) > CONTEXT]
    # Indexed by text, kind and figure.
    results = np.array([[read(engine.runtime, text) for engine in engines] for text in texts])
    print(f"{engines[0].info.quantization}, {len(texts)} texts of {CONTEXT} tokens")
    print("| `kv_cache` | Bytes per token | Perplexity | Prompt tokens/s | One stream, tokens/s |")
    print("|---|---|---|---|---|")
    for at, (kind, engine) in enumerate(zip(KINDS, engines, strict=True)):
        _, reading, decoding = np.median(results[:, at], 0)
        size, perplexity = engine.info.cache_bytes_per_token, math.exp(results[:, at, 0].mean())
        print(f"| {kind} | {size:,} | {perplexity:.3f} | {reading:.0f} | {decoding:.1f} |")


if __name__ == "__main__":
    main()
