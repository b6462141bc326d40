"""Rewrites the calls and results of a history into what a template takes."""

from collections.abc import Iterator
from typing import Any

from gateway.chat.abilities import Abilities
from gateway.chat.formats import generic
from gateway.chat.formats.generic import Messages, Spell
from gateway.constraints import budget

# Many templates pair calls and results by their order, or leave a turn open until its result.
NO_RESULT = "(no result)"


def arrange_steps(messages: Messages, can: Abilities, spell: Spell) -> Messages:
    arranged: Messages = []
    names: dict[str, str] = {}
    last_answer = max((at for at, each in enumerate(messages) if _is_answer(each)), default=-1)
    for at, message, results in _steps(messages):
        calls = message.get("tool_calls", [])
        names |= {call["id"]: call["function"]["name"] for call in calls}
        if calls and can.calls:
            is_last = at == len(messages) - 1
            paired, results = ([], []) if is_last else _pair(calls, results)
            *before, turn = _with_text_kept(message, can, is_old=at < last_answer)
            arranged += before
            arranged += [turn, *paired] if can.parallel_calls else _singly(turn, paired)
        elif message:
            arranged.append(generic.with_calls_as_text(message, spell) if calls else message)
        arranged += results if can.stray_results or not results else [_as_text(results, names)]
    return arranged


def _steps(messages: Messages) -> Iterator[tuple[int, dict[str, Any], Messages]]:
    """Each message with its position and the results after it. Results that come first have {}."""
    starts = [at for at, each in enumerate(messages) if each["role"] != "tool"]
    yield -1, {}, messages[: starts[0] if starts else None]
    for at, end in budget.each(zip(starts, [*starts[1:], None], strict=False)):
        yield at, messages[at], messages[at + 1 : end]


def _is_answer(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _pair(calls: Messages, results: Messages) -> tuple[Messages, Messages]:
    """One result for each call, and the results that are left over."""
    waiting = {call["id"]: index for index, call in enumerate(calls)}
    paired: Messages = []
    others: Messages = []
    for result in budget.each(results):
        (others if waiting.pop(result["tool_call_id"], None) is None else paired).append(result)
    for call_id, index in budget.each(waiting.items()):
        paired.insert(index, {"role": "tool", "content": NO_RESULT, "tool_call_id": call_id})
    return paired, others


def _with_text_kept(message: dict[str, Any], can: Abilities, *, is_old: bool) -> Messages:
    """The message with the calls, after one with its text if the template would drop that."""
    turn, text = dict(message), message["content"]
    if not can.name_with_calls:
        turn.pop("name", None)
    if text and not (can.text_with_old_calls if is_old else can.text_with_calls):
        if can.call_opening:
            return [turn | {"text_before_calls": True}]
        return [{"role": "assistant", "content": text}, turn | {"content": ""}]
    if text and not can.text_and_thought_with_calls:
        turn["content"] = "\n\n".join(filter(None, [turn.pop("reasoning_content", ""), text]))
    return [turn]


def _singly(turn: dict[str, Any], results: Messages) -> Messages:
    """Each call in a turn of its own, followed by its result."""
    calls = {call["id"]: call for call in turn["tool_calls"]}
    missing = ({"role": "tool", "content": NO_RESULT, "tool_call_id": each} for each in calls)
    arranged: Messages = []
    for result in budget.each(results or missing):
        arranged += [turn | {"tool_calls": [calls[result["tool_call_id"]]]}, result]
        turn = {"role": "assistant", "content": ""}
    return arranged if results else arranged[:-1]


def _as_text(results: Messages, names: dict[str, str]) -> dict[str, Any]:
    framed = (
        generic.result_as_text(each["content"], names.get(each["tool_call_id"], each.get("name")))
        for each in budget.each(results)
    )
    return {"role": "user", "content": "\n".join(framed)}
