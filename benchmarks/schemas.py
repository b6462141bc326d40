"""How many real schemas a server accepts under `strict`, and whether its replies fit them.

    python -m benchmarks.schemas SCHEMAS.jsonl

Each line of the file is an object with a `set` and a `schema`, as made from JSONSchemaBench.
"""

import argparse
import asyncio
import json
import sys
from collections import Counter, defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jsonschema
from openai import APIStatusError, AsyncOpenAI

from backends.system.files import read_text
from benchmarks.peers import OURS, ours_with
from benchmarks.servers import running

COLUMNS = ("schemas", "refused", "valid", "invalid", "cut", "failed")


async def attempt(api: AsyncOpenAI, schema: Any, max_tokens: int) -> tuple[str, str]:
    """The outcome, and its cause."""
    try:
        reply = await api.chat.completions.create(
            model="model",
            messages=[{"role": "user", "content": "Write a short example in JSON."}],
            response_format={
                "type": "json_schema",
                "json_schema": {"name": "example", "schema": schema, "strict": True},
            },
            max_tokens=max_tokens,
            temperature=0.7,
            seed=0,
        )
    except APIStatusError as error:
        return "refused" if error.status_code == 400 else "failed", error.message
    if reply.choices[0].finish_reason == "length":
        return "cut", ""
    try:
        value = json.loads(reply.choices[0].message.content or "")
        jsonschema.validators.validator_for(schema)(schema).validate(value)
    except (ValueError, jsonschema.ValidationError) as error:
        return "invalid", str(error)
    return "valid", ""


async def survey(base_url: str, cases: list[Any], max_tokens: int) -> dict[str, Counter[str]]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    pending = iter(cases)

    async def client(api: AsyncOpenAI) -> None:
        for case in pending:
            outcome, cause = await attempt(api, case["schema"], max_tokens)
            counts[case["set"]].update(["schemas", outcome])
            if cause:
                print(case["set"], case.get("name"), outcome, cause[:300], file=sys.stderr)

    async with AsyncOpenAI(base_url=base_url, api_key="any", max_retries=0) as api:
        await asyncio.gather(*(client(api) for _ in range(16)))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend", default="llama")
    parser.add_argument("--max-tokens", type=int, default=256)
    arguments = parser.parse_args()
    cases = [json.loads(line) for line in read_text(arguments.file).split("\n") if line.strip()]
    with TemporaryDirectory() as folder:
        # Some schemas are longer than the model's context, and the grammar is what is on trial.
        model = {"source": arguments.model, "backend": arguments.backend, "describe_schema": False}
        with running(OURS, ours_with(Path(folder), model=model), "model") as server:
            counts = asyncio.run(survey(server.base_url, cases, arguments.max_tokens))
    print(f"| Set | {' | '.join(COLUMNS)} |\n|---{'|---' * len(COLUMNS)}|")
    for name, count in counts.items():
        print(f"| {name} | {' | '.join(str(count[column]) for column in COLUMNS)} |")


if __name__ == "__main__":
    main()
