"""Writes patterns as Lark expressions.

llguidance's lexer takes the longest lexeme and never goes back, so of two strings that begin alike
one could rule the other out. Fixed text is therefore written as one lexeme for each character.
"""

import json
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping

from gateway.chat.syntax.pieces import (
    Arguments,
    Call,
    Either,
    Pattern,
    Piece,
    Run,
    Slot,
    pieces,
)
from gateway.chat.syntax.signature import Signature
from gateway.constraints import budget
from gateway.constraints.builder import ANY_TEXT, GrammarBuilder, literal
from gateway.constraints.references import Schema


def characters(text: str) -> str:
    return " ".join(map(literal, text))


def one_of(options: Iterable[str | None]) -> str | None:
    """None stands for what cannot be written, and "" for nothing."""
    possible = list(dict.fromkeys(option for option in options if option is not None))
    if not any(possible):
        return "" if possible else None
    return f"({' | '.join(filter(None, possible))}){'?' if '' in possible else ''}"


def without(text: str, marks: Iterable[str]) -> str:
    """The terminal `text`, wherever it holds none of the terminals `marks`."""
    never = one_of(marks)
    return f"({text} & ~({ANY_TEXT} {never} {ANY_TEXT}))" if never else text


class LarkWriter:
    """Adds rules to a builder, and each of them only once."""

    def __init__(self, builder: GrammarBuilder) -> None:
        self.builder = builder
        self._names: dict[Hashable, str] = {}
        self._pending: deque[tuple[Hashable, Callable[[], str]]] = deque()

    def once(self, key: Hashable, make: Callable[[], str]) -> str:
        budget.check()
        if key not in self._names:
            self._names[key] = make()
        return self._names[key]

    def rule(self, body: str) -> str:
        return body and self.once(("rule", body), lambda: self.builder.rule(body))

    def lexeme(self, body: str) -> str:
        return self.once(("lexeme", body), lambda: self.builder.terminal(body))

    def lazy(self, body: str) -> str:
        """One lexeme, which ends as early as it can and then wins over any that goes on."""
        return self.once(("lazy", body), lambda: self.builder.rule(self.lexeme(body), lazy=True))

    def name(self, key: Hashable) -> str:
        """For a rule that is used before `define` gives its body."""
        return self.once(("name", key), self.builder.declare)

    def define(self, key: Hashable, body: str) -> None:
        self.builder.define(self.name(key), body)

    def recursive(self, key: Hashable, make: Callable[[], str]) -> str:
        """A rule that may contain itself. A queue keeps long chains of them off the stack."""
        if ("name", key) not in self._names:
            self.name(key)
            self._pending.append((key, make))
            is_outermost = len(self._pending) == 1
            while is_outermost and self._pending:
                self.define(self._pending[0][0], self._pending[0][1]())
                self._pending.popleft()
        return self.name(key)

    def json(self, tool: Signature, schema: Schema) -> str:
        text = json.dumps(schema)
        key = ("json", text, tool.name if '"$ref"' in text else None)
        return self.once(key, lambda: self.builder.json(tool.parameters, schema))

    def expression(
        self,
        pattern: Pattern,
        slots: Mapping[Slot, str] = {},
        tool: Signature | None = None,
        *,
        is_lexeme: bool = False,
    ) -> str | None:
        """For a pattern with no free text in it. None if it cannot be written."""

        def write(piece: Piece) -> str | None:
            match piece:
                case str():
                    return literal(piece) if is_lexeme else self.rule(characters(piece))
                case Run(least=0) if is_lexeme:
                    # Counting would multiply the lexer's states, since each tool has a lexeme.
                    return f"/{piece.characters}*/"
                case Run():
                    run = f"/{piece.characters}{{{piece.least or 1},{piece.most}}}/"
                    return run if piece.least else self.rule(f"{run}?")
                case Slot():
                    return slots[piece]
                case Arguments() if tool:
                    return piece.rule(tool, self)
                case Either():
                    return one_of(map(sequence, piece.parts))
                case Call():
                    return sequence(piece.parts)
            return None

        def sequence(parts: Pattern) -> str | None:
            written = list(map(write, pieces(parts)))
            return None if None in written else " ".join(filter(None, written))

        return sequence(pattern)
