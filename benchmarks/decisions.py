"""28 questions about a 100-token text: decided in parallel, beside JSON written token by token.

python -m benchmarks.decisions
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import jsonschema
from openai import OpenAI

from benchmarks.servers import configured
from gateway.inference.decisions.presets import BUILT_IN, read_preset


class Run(NamedTuple):
    passes: int
    # Read anew or written.
    tokens: int
    text: str


def closed(schema: dict[str, Any]) -> dict[str, Any]:
    return schema | {"required": list(schema["properties"]), "additionalProperties": False}


def decide(client: OpenAI, schema: dict[str, Any], text: str) -> Run:
    body = {"model": "chat", "input": text, "schema": schema}
    reply: Any = client.post("/decisions", body=body, cast_to=object)
    fresh = reply["usage"]["input_tokens"] - reply["usage"]["input_tokens_details"]["cached_tokens"]
    return Run(reply["timings"]["forward_passes"], fresh, json.dumps(reply["parsed"]))


def write(client: OpenAI, schema: dict[str, Any], text: str, model: str, is_free: bool) -> Run:
    messages: list[Any] = [{"role": "user", "content": text}]
    options: dict[str, Any] = {}
    if is_free:
        # Without an example, a small model copies the questions out instead of answering.
        fields = schema["properties"]
        task = "Reply with only a JSON object that has all these keys, for the user's text."
        example = {name: field.get("enum", [False])[0] for name, field in fields.items()}
        messages[:0] = [
            {"role": "system", "content": "\n".join([task, *starmap(_in_words, fields.items())])},
            {"role": "user", "content": "A customer paid 4 dollars for a coffee."},
            {"role": "assistant", "content": json.dumps(example)},
        ]
    else:
        details = {"name": "reply", "schema": schema, "strict": True}
        options["response_format"] = {"type": "json_schema", "json_schema": details}
    reply: Any = client.chat.completions.create(
        model=model, messages=messages, temperature=0, max_tokens=600, **options
    )
    fresh = reply.usage.total_tokens - reply.usage.prompt_tokens_details.cached_tokens
    return Run(reply.timings["forward_passes"], fresh, reply.choices[0].message.content)


def _in_words(name: str, field: dict[str, Any]) -> str:
    values = ", ".join(map(json.dumps, field.get("enum", [True, False])))
    return f"- {name}: {field['description']} ({values})"


def is_valid(text: str, schema: dict[str, Any]) -> bool:
    try:
        jsonschema.validate(json.loads(text[text.find("{") : text.rfind("}") + 1]), schema)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--backend", default="llama")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    preset = read_preset(BUILT_IN / "3-payment.json")
    schema, sentences = closed(preset.schema_), preset.input.removesuffix(".").split(". ")
    shared = {"source": arguments.model, "backend": arguments.backend}
    with configured(chat=shared, plain=shared | {"lookup": False}) as client:
        ways: dict[str, Callable[[str], Run]] = {
            "Decision": partial(decide, client, schema),
            "Free JSON": partial(write, client, schema, model="chat", is_free=True),
            "Free JSON, no lookup": partial(write, client, schema, model="plain", is_free=True),
            "Constrained JSON": partial(write, client, schema, model="chat", is_free=False),
        }
        results: dict[str, list[tuple[float, Run]]] = {name: [] for name in ways}
        # Round 0 caches the questions, and is not counted. Each text differs from its start.
        for number in range(arguments.rounds + 1):
            text = (
                f"{number}. {'. '.join(random.Random(number).sample(sentences, len(sentences)))}."
            )
            for name, way in ways.items():
                start, run = time.perf_counter(), way(text)
                results[name] += [(time.perf_counter() - start, run)] if number else []
    print("| Way | Seconds | Decision's speed-up | Passes | Uncached tokens | Valid |")
    print("|---|---|---|---|---|---|")
    for name, runs in results.items():
        ratios = [
            theirs[0] / ours[0] for theirs, ours in zip(runs, results["Decision"], strict=True)
        ]
        cells = [
            f"{statistics.median(seconds for seconds, _ in runs):.2f}",
            f"{statistics.median(ratios):.2f}",
            f"{statistics.median(run.passes for _, run in runs):.0f}",
            f"{statistics.median(run.tokens for _, run in runs):.0f}",
            f"{sum(is_valid(run.text, schema) for _, run in runs)} of {len(runs)}",
        ]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
