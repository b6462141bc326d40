"""Writes four contexts' worth with `overflow = "shift"`, and shows the speed and the text.

python -m benchmarks.sliding --backend llama
"""

import argparse
import time
from itertools import pairwise

from benchmarks.servers import configured

OPENING = (
    "Chapter 1\n\nThe old lighthouse keeper had not spoken to anyone for eleven years when the"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--backend", default="llama")
    parser.add_argument("--context", type=int, default=512)
    arguments = parser.parse_args()
    context = arguments.context
    settings = {"source": arguments.model, "backend": arguments.backend, "context": context}
    with configured(model=settings | {"overflow": "shift", "lookup": False}) as client:
        stream = client.completions.create(
            model="model",
            prompt=OPENING,
            max_tokens=4 * context + 1,
            temperature=0.9,
            seed=1,
            logprobs=0,
            stream=True,
            # The end tokens of SmolLM2.
            extra_body={
                "min_p": 0.05,
                "repetition_penalty": 1.1,
                "logit_bias": dict.fromkeys("012", -100),
            },
        )
        tokens = [
            (time.perf_counter(), text, logprob or 0)
            for chunk in stream
            if (scores := chunk.choices[0].logprobs)
            for text, logprob in zip(scores.tokens or [], scores.token_logprobs or [], strict=True)
        ]
    print("| Context | Tokens/s | Longest pause, ms | Mean logprob |\n|---|---|---|---|")
    for number in range(4):
        times, _, logprobs = zip(*tokens[number * context :][: context + 1], strict=True)
        pause = max(later - earlier for earlier, later in pairwise(times))
        rate, mean = context / (times[-1] - times[0]), sum(logprobs) / len(logprobs)
        print(f"| {number + 1} | {rate:.1f} | {pause * 1000:.0f} | {mean:.2f} |")
    print("\nIt ends: …" + "".join(text for _, text, _ in tokens[-120:]))


if __name__ == "__main__":
    main()
