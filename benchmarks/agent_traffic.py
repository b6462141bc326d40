"""A coding agent's requests. Every server gets the same history, whatever it has written."""

import json
import random

from benchmarks.texts import Body, words

# With the tools and the template's own text, the system prompt has about 8,000 tokens.
_SYSTEM_WORDS, _TOOLS, _TOOL_WORDS = 5800, 10, 100
_TURNS, _RESULT_WORDS = 10, 100
# Stands among the requests where the server is stopped and started again.
RESTART: Body = {"restart": True}


def sitting(rng: random.Random) -> list[Body]:
    """Five turns, a second conversation of two, a restart, and five more turns of the first."""
    system = {"role": "system", "content": words(rng, _SYSTEM_WORDS)}
    tools = [_tool(rng, number) for number in range(_TOOLS)]
    first, second = (_turns(rng, system, tools, count) for count in (_TURNS, 2))
    titled = [[turn, _title(rng)] for turn in first]
    steps = [*titled[: _TURNS // 2], second, [RESTART], *titled[_TURNS // 2 :]]
    return [body for step in steps for body in step][:-1]


def _tool(rng: random.Random, number: int) -> Body:
    path = {"type": "string", "description": words(rng, 10)}
    parameters = {"type": "object", "properties": {"path": path}, "required": ["path"]}
    function = {"name": f"tool_{number}", "description": words(rng, _TOOL_WORDS)}
    return {"type": "function", "function": function | {"parameters": parameters}}


def _turns(rng: random.Random, system: Body, tools: list[Body], count: int) -> list[Body]:
    messages, turns = [system, {"role": "user", "content": words(rng, 30)}], []
    for number in range(count):
        turns.append({"messages": messages, "tools": tools, "max_tokens": 24, "temperature": 0.8})
        function = {"name": f"tool_{number}", "arguments": json.dumps({"path": words(rng, 3)})}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        result = {"role": "tool", "tool_call_id": call["id"], "content": words(rng, _RESULT_WORDS)}
        messages = [*messages, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
    return turns


def _title(rng: random.Random) -> Body:
    question = {"role": "user", "content": f"Write a title for this: {words(rng, 100)}"}
    return {"messages": [question], "max_tokens": 8, "temperature": 0.8}
