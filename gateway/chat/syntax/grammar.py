"""Turns the graph of a whole reply into a grammar.

Each rule matches the beginnings of replies that lead to one node. Such rules recur on the left,
which costs llguidance the same at every token however many calls a reply has.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from gateway.chat.syntax.graph import Node, link
from gateway.chat.syntax.lark import LarkWriter, characters, one_of, without
from gateway.chat.syntax.pieces import (
    NAME,
    SPACE,
    Arguments,
    Call,
    Pattern,
    Piece,
    Run,
    Stop,
    pieces,
)
from gateway.chat.syntax.signature import Signature
from gateway.constraints import budget
from gateway.constraints.builder import ANY_TEXT, literal

_ANY_NAME = "/[A-Za-z0-9_.-]+/"
# Past this many tools, a lexeme for each one's head is more than llguidance's lexer takes.
_MOST_HEADS = 256
# A grammar has room for 65,000 symbols, so only the start of a name is spelled out. That is enough
# to tell it from any fixed text.
_SPELLED_OUT = 12
_FREE = (Stop.THOUGHT, Stop.TEXT)


class CallBesideJSON(Call):
    """A call that begins as a JSON answer does, so that both must be made of the same lexemes."""

    def as_json(self, tool: Signature, writer: LarkWriter) -> str:
        raise NotImplementedError


class ReplyGrammar:
    def __init__(
        self, writer: LarkWriter, tools: Sequence[Signature], answer: str | None, never: Pattern
    ) -> None:
        """Text may not hold the beginning of `never`."""
        self._writer, self._tools, self._answer = writer, tools, answer
        firsts = [node.piece for node in link(never, for_grammar=True).firsts]
        self._text = without(ANY_TEXT, filter(None, map(self._opening, firsts)))

    def rule(self, pattern: Pattern) -> str:
        start, end = Node(None, [link(pattern, for_grammar=True)]), Node(Stop.END)
        ways_in, waiting = defaultdict[Node, list[str]](list), [start]
        while waiting:
            node = waiting.pop()
            before = "" if node is start else self._writer.name(node)
            for step, reached in self._steps(node):
                reached = end if reached.piece is Stop.END else reached
                waiting += [reached] if reached not in ways_in and reached is not end else []
                ways_in[reached].append(f"{before} {step}".strip())
        for node, ways in ways_in.items():
            self._writer.define(node, one_of(ways) or '""')
        return self._writer.name(end)

    def _steps(self, node: Node) -> Iterator[tuple[str, Node]]:
        """What may be written after a node's piece, or for free text from its start."""
        ways = list(_ways(node.next, (), set()))
        text = self._text if node.piece is Stop.TEXT else ANY_TEXT if node.piece in _FREE else ""
        # Where text could go on, only a lazy lexeme can take over from it.
        is_contested = bool(text) or any(way.piece in (Stop.TEXT, Stop.ANSWER) for _, way in ways)
        for spaces, way in ways:
            gap = self._writer.expression(spaces) or ""
            lead = text or "".join(f"/{run.characters}{{0,{run.most}}}/" for run in spaces)
            if way.piece is Stop.END:
                yield (f"{self._writer.lexeme(text)}?" if text else gap), way
            elif way.piece in _FREE:
                yield from [] if text else [("", way)]
            elif way.piece is Stop.ANSWER:
                yield f"{gap} {self._answer}", way
            elif isinstance(way.piece, Call):
                yield self._calls(way.piece, gap, lead if is_contested else None, ways), way
            elif is_contested and isinstance(way.piece, str):
                yield self._writer.lazy(f"{lead} {literal(way.piece)}"), way
            else:
                yield f"{gap} {self._writer.expression(way.piece or ())}", way

    def _calls(self, call: Call, gap: str, lead: str | None, ways: list["_Way"]) -> str:
        """After text, a call that has no opener of its own is known by all of its head."""
        writer = self._writer
        head, rest = _split(call, with_name=len(self._tools) <= _MOST_HEADS)
        has_answer = any(way.piece is Stop.ANSWER for _, way in ways)

        def one(tool: Signature) -> str | None:
            name = {
                NAME: f"{characters(tool.name[:_SPELLED_OUT])} {literal(tool.name[_SPELLED_OUT:])}"
            }
            if has_answer and isinstance(call, CallBesideJSON):
                return f"{gap} {call.as_json(tool, writer)}"
            if lead is None:
                return writer.expression(call, name, tool)
            opening = writer.expression(head, {NAME: literal(tool.name)}, is_lexeme=True)
            return f"{writer.lazy(f'{lead} {opening}')} {writer.expression(rest, name, tool)}"

        def every() -> str:
            return writer.rule(one_of(map(one, budget.each(self._tools))) or "")

        return f"{gap if lead is None else ''} {writer.once((call, lead, has_answer), every)}"

    def _opening(self, piece: Piece | None) -> str | None:
        if isinstance(piece, Call):
            return self._writer.expression(_split(piece)[0], {NAME: _ANY_NAME}, is_lexeme=True)
        return literal(piece) if isinstance(piece, str) else None


# The optional spacing on the way to a node, and that node.
_Way = tuple[tuple[Run, ...], Node]


def _ways(node: Node, spaces: tuple[Run, ...], seen: set[_Way]) -> Iterator[_Way]:
    if (spaces, node) in seen:
        return
    seen.add((spaces, node))
    if isinstance(node.piece, Run) and not node.piece.least:
        is_plain = node.piece.characters == SPACE.characters
        yield from _ways(node.next, (SPACE if is_plain else node.piece,), seen)
    elif node.piece is None or node.piece is Stop.PAUSE:
        for each in node.following:
            yield from _ways(each, spaces, seen)
    else:
        yield spaces, node


def _split(call: Call, *, with_name: bool = True) -> tuple[Pattern, Pattern]:
    """A call's head runs to the last string before its arguments, or before its name."""
    parts = list(pieces(call.parts))
    ends = (isinstance(part, Arguments) or (part is NAME and not with_name) for part in parts)
    count = next((at for at, is_end in enumerate(ends) if is_end), 0)
    while count and not isinstance(parts[count - 1], str):
        count -= 1
    return tuple(parts[:count]), tuple(parts[count:])
