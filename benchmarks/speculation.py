"""Each source of drafts beside no speculation, through a server, one request at a time.

python -m benchmarks.speculation prediction lookup
python -m benchmarks.speculation draft --model HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M
"""

import argparse
import random
import statistics
import time
from typing import Any

from openai import OpenAI

from benchmarks.servers import configured

_THINGS = "price weight height count speed score width depth level total".split()  # noqa: SIM905
_EVENTS = [
    "The {0} of the new bridge was checked on day {1}, and the engineers found no fault in it.",
    "A second team measured the {0} again after {1} hours and sent its notes to the council.",
    "Nobody could explain why the {0} had changed by {1} percent during the night.",
    "The mayor promised that the {0} would be published within {1} days of the meeting.",
]


def request_for(source: str, chance: random.Random) -> dict[str, Any]:
    """New text each time, so that the prompt is read in full."""
    things = chance.sample(_THINGS, 8)
    if source == "draft":
        question = f"Write a Python function that sorts records by {things[0]}, and explain it."
        return {"messages": [{"role": "user", "content": question}], "max_tokens": 128}
    if source == "lookup":
        text = " ".join(
            _EVENTS[at % 4].format(t, chance.randrange(99)) for at, t in enumerate(things)
        )
        question = f"Report:\n{text}\n\nRepeat the report above word for word."
        return {"messages": [{"role": "user", "content": question}], "max_tokens": 200}
    code = "class Item:\n    def __init__(self, values):\n        self.values = values\n" + "".join(
        f'\n    def {name}(self):\n        return self.values["{name}"] * {chance.randrange(99)}\n'
        for name in things
    )
    question = f"```python\n{code}```\nRename the class to Product. Reply with only the whole code."
    prediction = {"type": "content", "content": f"```python\n{code}```"}
    messages = [{"role": "user", "content": question}]
    return {"messages": messages, "max_tokens": 300, "prediction": prediction}


def timed(client: OpenAI, model: str, body: dict[str, Any]) -> tuple[float, float, int]:
    """Seconds for the whole request, tokens/s while generating, and tokens."""
    start = time.perf_counter()
    reply = client.chat.completions.create(model=model, temperature=0, **body)
    rate = reply.timings["tokens_per_second"]
    return time.perf_counter() - start, rate, reply.usage.completion_tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+", choices=["prediction", "lookup", "draft"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend", default="llama")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    shared = {"source": arguments.model, "backend": arguments.backend, "context": 1024}
    print(
        "| Source | Tokens, off and on | Off, tokens/s | On | Speed-up | With the prompt's time |"
    )
    print("|---|---|---|---|---|---|")
    for source in arguments.sources:
        on = shared | {"lookup": source == "lookup"}
        on |= {"draft_model": arguments.draft_model} if source == "draft" else {}
        with configured(off=shared | {"draft_tokens": 0}, on=on) as client:
            bodies = [request_for(source, random.Random(n)) for n in range(arguments.rounds)]
            pairs = [(timed(client, "off", body), timed(client, "on", body)) for body in bodies]
        sides = list(zip(*pairs, strict=True))
        cells = [
            " and ".join(f"{statistics.median(each[2] for each in side):.0f}" for side in sides),
            *(f"{statistics.median(each[1] for each in side):.1f}" for side in sides),
            f"{statistics.median(on[1] / off[1] for off, on in pairs):.2f}",
            f"{statistics.median(off[0] / on[0] for off, on in pairs):.2f}",
        ]
        print(f"| {source} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
