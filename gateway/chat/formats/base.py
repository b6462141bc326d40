"""What a tool-call format provides, and the one implementation for formats with JSON arguments."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from gateway.chat.cursor import Cursor, Reading
from gateway.constraints.builder import GrammarBuilder, literal
from gateway.constraints.schema import Enforceable


@dataclass(frozen=True)
class Offered:
    """A tool that the model may call in this reply."""

    name: str
    parameters: Enforceable
    param: str
    strict: bool


Tools = Mapping[str, Offered]


class CallSink(Protocol):
    def open_call(self, name: str) -> None: ...

    def arguments(self, text: str) -> None: ...


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Calls read: opener, first, CALL, then (between, CALL) for each further one, then end."""

    opener: str
    first: str
    # None if the format has only one call in a reply.
    between: str | None
    end: str = ""
    # A call is: its name, middle, its arguments, tail.
    middle: str
    tail: str = ""
    # Control tokens that are part of the syntax.
    markers: tuple[str, ...] = ()
    # False if a reply is either text or calls, and the opener counts only at its start.
    follows_text: bool = True

    def spell(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        spelled = [
            name + self.middle + self.spell_arguments(args) + self.tail for name, args in calls
        ]
        return self.opener + self.first + (self.between or "").join(spelled) + self.end

    def spell_arguments(self, arguments: dict[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def is_written_by(self, rendered: str, call: tuple[str, dict[str, Any]]) -> bool:
        """Whether a template, given `call` in the history, wrote it in this format."""
        return self.spell([call]) in rendered

    def history_id(self, call_id: str) -> str:
        return call_id

    def rule(self, tools: Tools, parallel: bool, builder: GrammarBuilder) -> str:
        """The Lark expression for all that follows the opener."""
        calls = [
            f"{self.head_rule(name)} {self.arguments_rule(t, builder)}" for name, t in tools.items()
        ]
        call = f"{builder.rule(' | '.join(calls))} {literal(self.tail)}"
        more = f"({literal(self.between)} {call})*" if parallel and self.between else ""
        return f"{literal(self.first)} {call} {more} {literal(self.end)}"

    def head_rule(self, name: str) -> str:
        return literal(name + self.middle)

    def arguments_rule(self, tool: Offered, builder: GrammarBuilder) -> str:
        return builder.json(tool.parameters)

    def read(self, cursor: Cursor, tools: Tools, sink: CallSink) -> Reading[bool]:
        """Read all that follows the opener, and say whether every call was whole."""
        if self.first:
            yield from cursor.take([self.first])
        while True:
            head = yield from cursor.word(self.middle)
            if head is None:
                return False
            tool = tools[self.name_in(head)]
            sink.open_call(tool.name)
            if not (yield from self.read_arguments(cursor, tool, sink)):
                return False
            if not (self.between and (yield from cursor.take([self.tail + self.between]))):
                return True

    def name_in(self, head: str) -> str:
        return head

    def read_arguments(self, cursor: Cursor, tool: Offered, sink: CallSink) -> Reading[bool]:
        return cursor.json_object(sink.arguments)
