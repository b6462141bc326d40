"""What a thinking budget and the loop guard do to a real model's replies.

    python -m benchmarks.thinking record thoughts.jsonl --model FILE.gguf
    python -m benchmarks.thinking replay thoughts.jsonl
    python -m benchmarks.thinking guard loops.jsonl --model FILE.gguf
    python -m benchmarks.thinking budget sums.jsonl --model FILE.gguf

`record` saves thoughts that nothing cuts, and `replay` says where the guard would cut each. `guard`
brings loops on with the guard at work. `budget` asks sums under a token limit.
"""

import argparse
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from openai import OpenAI

from backends.engine.loops import LoopDetector
from benchmarks.servers import configured

Reply = dict[str, Any]

# Half-remembered facts make a small model loop. A penalty below 1 brings that on sooner.
CASES: list[tuple[str, float]] = [
    ("Name five countries whose names end in 'lia'.", 1.0),
    ("What is the third line of the second verse of the anthem of Tuvalu?", 1.0),
    ("Which English word has the letters 'xq' in its middle?", 0.85),
    ("Who was the mayor of Tartu in 1907?", 0.85),
    ("Which US state has no letter in common with the word 'mackerel'?", 0.85),
    ("List the moves that solve the Tower of Hanoi with 4 disks.", 1.0),
    ("Write out a 9 by 9 identity matrix as a Python list. Draft it first.", 1.0),
    ("Make a table of FizzBuzz from 1 to 40. Draft it first.", 1.0),
]
LOOPING = ["Who was the mayor of Tartu in 1907?", "Name a word that rhymes with 'month'."]
STRONG_PENALTY = 0.7
SUMS = {
    "A shop sells pens at 3 for $2. What do 27 pens cost, in dollars?": 18,
    "What is 17 times 23?": 391,
    "A train goes 150 km in 2.5 hours. How many km does it go in 4 hours?": 240,
    "Ann is twice as old as Bo. Together they are 51. How old is Ann?": 34,
    "What is 15% of 240, plus 9?": 45,
    "How many minutes are there from 9:47 to 13:05?": 198,
}


def ask(api: OpenAI, system: str, deadline: float, prompt: str, fields: Reply) -> Reply:
    """What has come by the deadline is kept."""
    reply: Reply = {"prompt": prompt, "fields": fields, "thought": "", "answer": ""}
    with api.chat.completions.create(
        model="model",
        messages=[{"role": "system", "content": system}, {"role": "user", "content": prompt}],
        temperature=0,
        stream=True,
        extra_body=fields,
    ) as chunks:
        for choice in (chunk.choices[0] for chunk in chunks):
            reply["thought"] += getattr(choice.delta, "reasoning_content", "")
            reply["answer"] += choice.delta.content or ""
            reply |= {"finish": choice.finish_reason, "cut": getattr(choice, "reasoning_cut", None)}
            if time.monotonic() > deadline:
                break
    return reply


def ask_all(arguments: argparse.Namespace, cases: list[tuple[str, Reply]]) -> list[Reply]:
    model = {"source": arguments.model, "backend": "llama", "context": 4096}
    model |= {"cache_tokens": 16384} | ({"threads": arguments.threads} if arguments.threads else {})
    with configured(model=model) as api, ThreadPoolExecutor(len(cases)) as pool:
        asking = partial(ask, api, arguments.system, time.monotonic() + arguments.seconds)
        return list(pool.map(asking, *zip(*cases, strict=True)))


def first_loop(reply: Reply) -> int | None:
    """After how many bytes the guard would close the thought."""
    thought, detector = reply["thought"].encode(), LoopDetector(lambda: reply["prompt"])
    ends = range(0, len(thought), 32)
    return next((end for end in ends if detector.is_looping(thought[:end])), None)


def save(arguments: argparse.Namespace, replies: list[Reply]) -> list[Reply]:
    arguments.file.write_text("".join(f"{json.dumps(reply)}\n" for reply in replies))
    return replies


def recorded(arguments: argparse.Namespace) -> list[Reply]:
    return [json.loads(line) for line in arguments.file.read_text().splitlines()]


def record(arguments: argparse.Namespace) -> None:
    free = {"loop_guard": False, "keep_answer_room": False, "max_tokens": arguments.max_tokens}
    cases = [(prompt, free | {"repetition_penalty": penalty}) for prompt, penalty in CASES]
    save(arguments, ask_all(arguments, cases))


def replay(arguments: argparse.Namespace) -> None:
    print("| Prompt | Penalty | Thought, bytes | Cut at |\n|---|---|---|---|")
    for reply in recorded(arguments):
        penalty, size = reply["fields"]["repetition_penalty"], len(reply["thought"].encode())
        print(f"| {reply['prompt']} | {penalty} | {size} | {first_loop(reply) or ''} |")


def guard(arguments: argparse.Namespace) -> None:
    fields = {"repetition_penalty": STRONG_PENALTY, "max_tokens": arguments.max_tokens}
    cases = [(prompt, fields | {"keep_answer_room": False}) for prompt in LOOPING]
    for reply in save(arguments, ask_all(arguments, cases)):
        print(json.dumps(reply | {"thought": len(reply["thought"].encode())}))


def budget(arguments: argparse.Namespace) -> None:
    ways: dict[str, Reply] = {
        "Nothing is cut": {"keep_answer_room": False},
        "Room is kept": {},
        "A budget of 16": {"thinking_token_budget": 16},
    }
    limit, brief = {"max_tokens": arguments.max_tokens}, " Answer in one short sentence."
    sums = dict(list(SUMS.items())[: arguments.sums])
    cases = [(prompt + brief, way | limit) for way in ways.values() for prompt in sums]
    replies = iter(save(arguments, ask_all(arguments, cases)))
    print("| Way | Thoughts cut | Answers | Finished | Right |\n|---|---|---|---|---|")
    for name in ways:
        rows = []
        for right, reply in zip(sums.values(), replies, strict=False):
            is_right = re.search(rf"\b{right}\b", reply["answer"])
            rows.append([reply["cut"], reply["answer"], reply["finish"] == "stop", is_right])
        counts = (str(sum(map(bool, column))) for column in zip(*rows, strict=True))
        print(f"| {name} | {' | '.join(counts)} |")


def main() -> None:
    tasks = {task.__name__: task for task in (record, replay, guard, budget)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", help="A model that thinks, such as a GGUF file of SmolLM3-3B.")
    parser.add_argument("--max-tokens", type=int, default=1500)
    parser.add_argument("--seconds", type=float, default=600, help="When to stop waiting.")
    parser.add_argument("--sums", type=int, default=len(SUMS))
    parser.add_argument("--system", default="", help="Empty leaves SmolLM3 its own, a long one.")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    tasks[arguments.task](arguments)


if __name__ == "__main__":
    main()
