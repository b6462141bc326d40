"""Has a template write sample turns, and reads them back with a format."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from gateway.chat.abilities import QUESTION, Trial
from gateway.chat.formats.base import ToolFormat
from gateway.chat.reader import ReplyReader, ReplyShape
from gateway.chat.syntax.pieces import TAG
from gateway.chat.syntax.signature import Signature
from gateway.chat.thinking import Thinking
from gateway.constraints.enforceable import Enforceable

SampleCall = tuple[str, dict[str, Any]]

NAME, OTHER_NAME, DESCRIPTION = "look_outside", "read_clock", "Opens a window."
CALL: SampleCall = (NAME, {"side": "north", "storey": "upper"})
NESTED_CALL: SampleCall = (NAME, {"side": "north", "times": [7, "noon"]})
OTHER_CALL: SampleCall = (OTHER_NAME, {})
IDS = ("abcde1234", "fghij5678")
ANSWER, THOUGHT, RESULT = "Not today.", "It looks dry.", "Drizzle"

_PARAMETERS = {
    "type": "object",
    "properties": {
        "side": {"type": "string", "description": "Which"},
        "storey": {"type": "string", "description": "Which"},
        "times": {"type": "array", "items": {"type": "string"}, "description": "When"},
    },
    "required": ["side"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": DESCRIPTION, "parameters": _PARAMETERS},
    }
    for name in (NAME, OTHER_NAME)
]
_OFFERED = {
    name: Signature(name, Enforceable(_PARAMETERS, {}, frozenset()), "tools", False)
    for name in (NAME, OTHER_NAME)
}


def shared_start(one: str, other: str) -> str:
    pairs = enumerate(zip(one, other, strict=False))
    return one[: next((at for at, (a, b) in pairs if a != b), len(other))]


class Samples:
    """Each method gives what the template writes after the user's question, or ""."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.prompt = trial([QUESTION], TOOLS)

    def after(self, *messages: dict[str, Any], opens: bool, **variables: Any) -> str:
        tools = TOOLS if self.prompt else None
        text = self.trial([QUESTION, *messages], tools, add_generation_prompt=opens, **variables)
        return text.partition(QUESTION["content"])[2]

    def answer(self, **fields: str) -> str:
        message = {"role": "assistant", "content": ANSWER, "reasoning_content": "", **fields}
        return self.after(message, opens=False, enable_thinking=bool(fields))

    def calls(self, calls: Sequence[SampleCall], *, answered: bool, opens: bool = False) -> str:
        made = [
            {"id": each, "type": "function", "function": {"name": name, "arguments": arguments}}
            for each, (name, arguments) in zip(IDS, calls, strict=False)
        ]
        results = [{"role": "tool", "tool_call_id": call["id"], "content": RESULT} for call in made]
        turn = {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": made}
        return self.after(turn, *results * answered, opens=opens)

    def reply(self, written: str, thinking: Thinking) -> str:
        """The part of a turn with calls that the model would write, after any empty thought."""
        prompt = self.after(opens=True)
        cut = len(shared_start(written, prompt))
        cut = next((t.start() for t in TAG.finditer(written) if t.start() < cut < t.end()), cut)
        before, name, rest = written[cut:].partition(NAME)
        # A prompt may end with more than the history has, such as a turn of instructions.
        for mark in (*TAG.findall(prompt[cut:])[-1:], thinking.closer):
            before = before.rpartition(mark)[2]
        return before + name + rest if name else ""

    def is_written_in(self, form: ToolFormat, thinking: Thinking, call: SampleCall = CALL) -> bool:
        thinking = form.thinking or thinking
        reader = ReplyReader(ReplyShape(thinking, "may", form, _OFFERED, False, parallel=False))
        parts = reader.feed(self.reply(self.calls([call], answered=True), thinking), last=True)
        parts = [part for part in parts if part.text.strip()]
        if reader.has_strayed or [part.kind for part in parts[:2]] != ["call", "arguments"]:
            return False
        with suppress(ValueError):
            return (parts[0].text, json.loads(parts[1].text)) == call
        return False
