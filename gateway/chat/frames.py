"""Finds the plain text with which a template ends each thing that a caller wrote."""

import re
from dataclasses import dataclass
from typing import Any

from backends.escaping import BREAK, Escaper
from gateway.chat.abilities import Trial
from gateway.chat.probes import sample_call, sample_tools

# </tool_response>, [/INST], or a line that opens with "Assistant:" or "### Response:".
_MARK = r"<[^\s<>]{1,40}>|\[/?[A-Z_ ]{3,40}\]|\n(?:#+ )?[A-Za-z]+:"
_ADJACENT_MARKS = re.compile(rf"(?:{_MARK}|\W)*")


@dataclass(frozen=True)
class Frames:
    """The marks that are not tokens, by what they close."""

    turn: set[str]
    thought: set[str]
    argument: set[str]
    result: set[str]
    description: set[str]
    # Whether an argument's name goes into the prompt with no quoting.
    has_bare_keys: bool
    # The quotation mark around a string argument, if the template does not escape it inside.
    bare_quote: str


def find_frames(trial: Trial, escaper: Escaper) -> Frames:
    roles = ("system", "user", "assistant", "user")
    talk = trial([{"role": role, "content": "Zturn"} for role in roles], None)
    messages, tools = _tool_loop("Zkey", "Zvalue")
    # A template may drop a thought once a user's turn follows it.
    work = trial(messages, tools) + trial(messages[:-1], tools)

    def after(word: str, prompt: str) -> set[str]:
        # Nothing after a token can be reached, since the token cannot be forged.
        tails = (escaper.escape(tail).partition(BREAK)[0] for tail in prompt.split(word)[1:])
        runs = (run[0] for tail in tails if (run := _ADJACENT_MARKS.match(tail)))
        return {mark for run in runs for mark in re.findall(_MARK, run)}

    def closing(word: str) -> set[str]:
        # Other opening tags, such as <name>, are common in prose and end nothing.
        return {mark for mark in after(word, work) if re.search("^</|tool", mark, re.IGNORECASE)}

    odd = trial(*_tool_loop('Z"key', "Z'\"value"))
    quote = re.search(r"""(['"])Z'"value\1""", odd)
    return Frames(
        turn=after("Zturn", talk),
        thought=closing("Zthought"),
        argument=closing("Zvalue"),
        result=closing("Zresult"),
        description=closing("Zdescription"),
        has_bare_keys='Z"key' in odd,
        bare_quote=quote[1] if quote else "",
    )


def _tool_loop(key: str, value: str) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The last result answers no call, so it may get a frame of ours."""
    ids = "abcde1234", "fghij5678", "klmno9012"
    calls = [sample_call(each, {key: value}) for each in ids[:2]]
    messages: list[dict[str, Any]] = [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": "", "reasoning_content": "Zthought", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": each, "content": "Zresult"} for each in ids),
    ]
    return messages, sample_tools("Zdescription")
