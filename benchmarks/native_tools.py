"""Whether a real model thinks when asked to, and goes through a tool loop in its own syntax.

    python -m benchmarks.native_tools SOURCE

It needs a model of a few billion parameters, so it is not one of the tests.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from typing import Any

from openai import OpenAI

from benchmarks.servers import configured

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather now.", "parameters": PARAMETERS}


def checks(client: OpenAI) -> Iterator[tuple[str, bool, Any]]:
    """What is checked, whether it holds, and what was seen."""
    messages: list[Any] = [{"role": "system", "content": "Be very brief."}]

    def ask(*more: Any, **fields: Any) -> Any:
        reply = client.chat.completions.create(
            model="model", messages=[*messages, *more], temperature=0, max_tokens=400, **fields
        )
        return reply.choices[0].message

    card = client.models.retrieve("model").to_dict()
    yield "its own format", card["tool_format"] != "generic" and "thinking" in card, card

    for effort in ("none", "low"):
        message = ask({"role": "user", "content": "What is 2 + 3?"}, reasoning_effort=effort)
        has_thought = bool(getattr(message, "reasoning_content", None))
        is_clean = "5" in message.content and "think>" not in message.content
        yield f"effort {effort}", is_clean and has_thought == (effort != "none"), message.to_dict()

    fields = {"tools": [{"type": "function", "function": WEATHER}], "reasoning_effort": "none"}
    messages.append({"role": "user", "content": "What is the weather in Oslo?"})
    message = ask(**fields)
    calls = message.tool_calls or []
    made = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
    yield "a call", made == [("get_weather", {"city": "Oslo"})], message.to_dict()

    results = [{"role": "tool", "tool_call_id": c.id, "content": "Snow, -17 C"} for c in calls]
    message = ask(message.to_dict(), *results, **fields)
    yield "its result", "17" in (message.content or ""), message.to_dict()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a model, as `hearthgate serve` takes it")
    parser.add_argument("--threads", type=int, default=argparse.SUPPRESS)
    has_failed = False
    with configured(model={"context": 2048} | vars(parser.parse_args())) as client:
        for name, holds, seen in checks(client):
            print("ok    " if holds else "FAILED", name, json.dumps(seen), flush=True)
            has_failed |= not holds
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
