"""Rewrites the order of a history's roles into one that a template takes.

Nothing moves, so a conversation's next prompt still begins with its last one.
"""

from collections.abc import Iterator
from typing import Any

from gateway.chat.abilities import Abilities
from gateway.chat.formats.generic import Messages
from gateway.constraints import budget

_EMPTY_QUESTION = {"role": "user", "content": ""}


def with_instructions(messages: Messages, instructions: list[str]) -> Messages:
    """At the end of the opening system messages, where they stay cached."""
    if not instructions:
        return messages
    count = _opening_systems(messages)
    added = [{"role": "system", "content": text} for text in instructions]
    start = max(0, count - 1)
    return [*messages[:start], _merged([*messages[start:count], *added]), *messages[count:]]


def arrange_roles(messages: Messages, can: Abilities, *, open_reply: bool) -> Messages:
    count = _opening_systems(messages)
    opening, rest = messages[:count], messages[count:]
    if opening and not can.two_systems:
        opening = [_merged(opening)]
    if opening and not (can.system and (rest or can.system_alone)):
        question = rest[:1] if rest and rest[0]["role"] == "user" else []
        opening, rest = (
            [],
            [_merged([*opening, *question]) | {"role": "user"}, *rest[len(question) :]],
        )
    if not can.late_system:
        rest = [each | {"role": "user"} if each["role"] == "system" else each for each in rest]
    if rest and rest[0]["role"] != "user" and not can.assistant_first:
        rest = [_EMPTY_QUESTION, *rest]
    if open_reply and rest and rest[-1]["role"] == "assistant" and not can.assistant_last:
        rest = [*rest, _EMPTY_QUESTION]
    turns = _taking_turns(merge_repeats(rest, can, with_calls=False), can)
    return [*opening, *(each if can.empty_assistant else _not_empty(each) for each in turns)]


def _opening_systems(messages: Messages) -> int:
    return next((at for at, each in enumerate(messages) if each["role"] != "system"), len(messages))


def merge_repeats(messages: Messages, can: Abilities, *, with_calls: bool = True) -> Messages:
    """Text can join the calls that follow it, but nothing can follow calls in one message."""
    repeats = {"user": can.two_users, "assistant": can.two_assistants}
    runs: list[Messages] = []
    for message in budget.each(messages):
        role, last = message["role"], runs[-1][-1] if runs else {}
        is_apart = "tool_calls" in last or ("tool_calls" in message and not with_calls)
        if last.get("role") == role and not (repeats.get(role, True) or is_apart):
            runs[-1].append(message)
        else:
            runs.append([message])
    return list(map(_merged, runs))


def _merged(messages: Messages) -> dict[str, Any]:
    merged = dict(messages[-1])
    for key in ("content", "reasoning_content"):
        if texts := [each[key] for each in messages if each.get(key)]:
            merged[key] = "\n\n".join(texts)
    return merged


def _taking_turns(messages: Messages, can: Abilities) -> Iterator[dict[str, Any]]:
    previous = ""
    for message in budget.each(messages):
        if (previous, message["role"]) == ("tool", "user") and not can.user_after_result:
            yield {"role": "assistant", "content": ""}
        elif previous == message["role"] == "assistant" and not can.two_assistants:
            yield _EMPTY_QUESTION
        yield message
        previous = message["role"]


def _not_empty(message: dict[str, Any]) -> dict[str, Any]:
    is_empty = message["role"] == "assistant" and not (
        message["content"] or "tool_calls" in message
    )
    return message | {"content": " "} if is_empty else message
