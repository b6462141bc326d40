"""Accuracy and calibration on BANKING77 (Casanueva et al., 2020), beside constrained JSON.

Each intent's messages are dealt into two halves. `layouts` tries prompts on the first half, in
this process. `score` runs the second half through a server.

python -m benchmarks.banking layouts banking77.csv --intents 6
python -m benchmarks.banking score banking77.csv --intents 77
"""

import argparse
import asyncio
import csv
import json
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from openai import OpenAI

from backends.base import Score, Tokenize
from backends.process.worker import Worker
from benchmarks.decisions import closed, write
from benchmarks.servers import configured
from gateway.inference.decisions.answers import answer
from gateway.inference.decisions.evidence import Evidence
from gateway.inference.decisions.fields import read_fields
from gateway.inference.decisions.layout import Layout
from gateway.inference.decisions.planner import Planner
from gateway.models.served import ServedModel
from gateway.settings import ModelSettings, ServerSettings

LAYOUTS = {
    "The default": Layout(),
    "Spaces for underscores": Layout(spaces_values=True),
    "The same, a choice a line": Layout(spaces_values=True, between_options="\n"),
    "The text in quotes": Layout(before_text='Text: "', after_text='"'),
    "Told to classify": Layout(
        heading="Classify the user's message. Give your answer as JSON with these fields:"
    ),
}
_BINS = 10

Schema = dict[str, Any]
# The chosen intent, and its probability if there is one.
Guess = tuple[str, float | None]


def cases(arguments: argparse.Namespace, half: int) -> list[tuple[Schema, str, str]]:
    """With fewer than all intents, several sets of that many are drawn, with none in common."""
    texts: dict[str, list[str]] = defaultdict(list)
    with arguments.data.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            texts[row["category"]].append(row["text"])
    intents, size = random.Random(0).sample(sorted(texts), len(texts)), arguments.intents
    sets = [sorted(intents[at : at + size]) for at in range(0, len(intents) - size + 1, size)]
    return [
        (schema_for(chosen), text, intent)
        for chosen in sets[: arguments.sets]
        for intent in chosen
        for text in texts[intent][half::2][: arguments.each]
    ]


def schema_for(intents: list[str]) -> Schema:
    field = {"enum": intents, "description": "What is the bank customer's message about?"}
    return closed({"type": "object", "properties": {"intent": field}})


def report(name: str, guesses: list[Guess], truths: list[str], seconds: float) -> None:
    hits = [guess == truth for (guess, _), truth in zip(guesses, truths, strict=True)]
    gaps: dict[int, float] = defaultdict(float)
    for (_, confidence), hit in zip(guesses, hits, strict=True):
        if confidence is not None:
            gaps[min(int(confidence * _BINS), _BINS - 1)] += confidence - hit
    error = f"{sum(map(abs, gaps.values())) / len(hits):.3f}" if gaps else ""
    accuracy = f"{statistics.mean(hits):.1%} of {len(hits)}"
    print(f"| {name} | {accuracy} | {error} | {seconds / len(hits):.2f} |", flush=True)


async def try_layouts(arguments: argparse.Namespace) -> None:
    settings, chosen = ModelSettings(source=arguments.model), cases(arguments, half=0)
    worker = Worker("chat", settings, ServerSettings().home)
    model = ServedModel("chat", settings, worker, await worker.start())
    for name, layout in LAYOUTS.items():
        start = time.perf_counter()
        guesses = [await decide_with(layout, model, schema, text) for schema, text, _ in chosen]
        report(name, guesses, [case[2] for case in chosen], time.perf_counter() - start)
    await worker.close()


async def decide_with(layout: Layout, model: ServedModel, schema: Schema, text: str) -> Guess:
    async def tokenize(texts: list[str]) -> list[list[int]]:
        return (await model.ask(Tokenize(texts, add_special=False))).tokens

    _, [question] = read_fields(schema)
    forest = await Planner(model, tokenize, Evidence([], text), layout).plan([question])
    totals = forest.totals((await model.ask(Score(forest.stretches))).logprobs)
    given: Any = answer(question, totals, 1)[0]
    return given.choice, given.confidence


def decide(client: OpenAI, schema: Schema, text: str, **options: float) -> Guess:
    body = {"model": "chat", "input": text, "schema": schema, **options}
    reply: Any = client.post("/decisions", body=body, cast_to=object)
    return reply["parsed"]["intent"], reply["answers"][0]["confidence"]


def constrain(client: OpenAI, schema: Schema, text: str) -> Guess:
    return json.loads(write(client, schema, text, "chat", is_free=False).text)["intent"], None


def score(arguments: argparse.Namespace) -> None:
    chosen = cases(arguments, half=1)
    with configured(chat={"source": arguments.model}) as client:
        ways: dict[str, Callable[[OpenAI, Schema, str], Guess]] = {
            "Decision": decide,
            "Constrained JSON": constrain,
            "Decision, with a cutoff of 0": partial(decide, cutoff=0),
        }
        for name, way in ways.items():
            # The questions are cached from then on, and the text is not.
            way(client, chosen[0][0], "Hello.")
            start = time.perf_counter()
            guesses = [way(client, schema, text) for schema, text, _ in chosen]
            report(name, guesses, [case[2] for case in chosen], time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["layouts", "score"])
    parser.add_argument("data", type=Path, help="a CSV file with `text` and `category`")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--intents", type=int, default=77, help="how many to choose among")
    parser.add_argument("--sets", type=int, help="the most sets of intents")
    parser.add_argument("--each", type=int, help="the most messages for each intent")
    arguments = parser.parse_args()
    print("| Way | Accuracy | Calibration error | Seconds each |\n|---|---|---|---|")
    if arguments.task == "layouts":
        asyncio.run(try_layouts(arguments))
    else:
        score(arguments)


if __name__ == "__main__":
    main()
