"""The names and types under which a template reads the fields of a message."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from gateway.chat.formats.generic import Messages
from gateway.chat.probes import has_in_order, sample

# Not a field: the thought is the first part of the content, as Mistral has it.
_PART = "content"
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan", _PART)


@dataclass(frozen=True)
class Dialect:
    # None if the template gives no past reasoning back.
    thought_key: str | None = None
    # Every assistant message must have a thought, if only an empty one.
    needs_thought: bool = False
    needs_parts: bool = False
    arguments_are_json: bool = False
    # The content of a message that has only calls.
    no_content: str | None = ""

    def translate(self, messages: Messages) -> Messages:
        return list(map(self._message, messages))

    def _message(self, given: dict[str, Any]) -> dict[str, Any]:
        message = dict(given)
        text, thought = message["content"], message.pop("reasoning_content", None)
        parts = [{"type": "text", "text": text}]
        if self.needs_thought and message["role"] == "assistant":
            thought = thought or ""
        if self.needs_parts:
            message["content"] = parts
        elif "tool_calls" in message:
            message["content"] = text or self.no_content
        if self.thought_key == _PART and thought:
            message["content"] = [{"type": "thinking", "thinking": thought}, *parts]
        elif self.thought_key and self.thought_key != _PART and thought is not None:
            message[self.thought_key] = thought
        if self.arguments_are_json and "tool_calls" in message:
            message["tool_calls"] = list(map(_with_json, message["tool_calls"]))
        return message


def _with_json(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def find_dialect(trial: Callable[..., str]) -> Dialect:
    """`trial` takes messages and variables. Each choice is the first that the template shows."""
    dialect = Dialect()

    def choose(changes: Iterable[dict[str, Any]], works: Callable[[Dialect], bool]) -> Dialect:
        return next(filter(works, (replace(dialect, **each) for each in changes)), dialect)

    def write(shape: str, tried: Dialect) -> str:
        return trial(tried.translate(sample(shape)[0]))

    def keeps(shape: str, tried: Dialect) -> bool:
        return has_in_order(write(shape, tried), sample(shape)[1])

    def shows_thought(tried: Dialect) -> bool:
        for shape in ("ucr", "ua"):
            messages, _ = sample(shape)
            messages[1]["reasoning_content"] = "Zthought"
            translated = tried.translate(messages)
            prompt = trial(translated, enable_thinking=True, add_generation_prompt=False)
            # A template that knows no parts may print the list as Python does.
            if "Zthought" in prompt and "'Zthought'" not in prompt and '"Zthought"' not in prompt:
                return True
        return False

    always = {"thought_key": _THOUGHT_KEYS[0], "needs_thought": True}
    dialect = choose([{}, {"needs_parts": True}, always], lambda tried: keeps("uau", tried))
    calls = [{"arguments_are_json": a, "no_content": c} for c in ("", None) for a in (False, True)]
    dialect = choose(calls, lambda tried: keeps("ucr", tried))
    # For empty content, some templates write an empty turn after the calls.
    usual = len(write("ucr", dialect))
    dialect = choose(
        [{"no_content": None}],
        lambda tried: keeps("ucr", tried) and len(write("ucr", tried)) < usual,
    )
    return choose([{"thought_key": key} for key in _THOUGHT_KEYS], shows_thought)
