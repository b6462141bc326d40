"""The pieces from which a reply format is declared.

A pattern is a piece, a string, or a tuple of patterns that follow each other. A string stands for
itself, except that white space with a line break in it stands for any spacing, or none.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from gateway.chat.cursor import Cursor, Reading, Sink
from gateway.chat.syntax.signature import Signature

if TYPE_CHECKING:
    from gateway.chat.syntax.lark import LarkWriter

# Such as <tool_call>, <|end|> and [ARGS].
TAG = re.compile(r"<[^\s<>]+>|\[/?[A-Z_]+\]")


@dataclass(frozen=True)
class Run:
    """Between `least` and `most` characters of one class."""

    characters: str
    least: int
    most: int
    # What we write for it.
    spelling: str = ""

    @cached_property
    def regex(self) -> re.Pattern[str]:
        return re.compile(f"{self.characters}{{1,{self.most}}}")


def space(spelling: str = "") -> Run:
    """It has a limit, or a model that may not write what it wants would write spaces for ever."""
    return Run(r"[ \t\r\n]", 0, 32, spelling)


SPACE = space()
NUMBER = Run("[0-9]", 1, 6, "0")
CALL_ID = Run("[A-Za-z0-9_-]", 1, 64, "call00000")


class Slot(Enum):
    """A word that the request or the tool's schema supplies."""

    NAME = auto()
    KEY = auto()
    TYPE = auto()


NAME, KEY, TYPE = Slot
# An argument's name that the schema does not list.
ANY_KEY = Run(r'[^<>"\/\n]', 1, 200)


class Stop(Enum):
    """Where fixed text ends, and the parser has something to do."""

    THOUGHT = auto()
    TEXT = auto()
    # Text that is held to a schema or a grammar.
    ANSWER = auto()
    # The thought, a call or an argument's opener is over, whatever follows.
    PAUSE = auto()
    CALL_END = auto()
    # A call to a tool that nobody offered.
    IGNORED = auto()
    # Text under a header that the format does not know.
    STRAY = auto()
    END = auto()


class Arguments(ABC):
    """The syntax of a call's arguments."""

    # The fixed strings in it, among which may be control tokens.
    marks: tuple[str, ...] = ()

    @abstractmethod
    def spell(self, arguments: dict[str, Any]) -> str: ...

    @abstractmethod
    def rule(self, tool: Signature, writer: "LarkWriter") -> str | None:
        """A Lark expression, or None if the tool cannot be called in this way."""

    @abstractmethod
    def read(self, cursor: Cursor, tool: Signature, sink: Sink) -> Reading[bool]:
        """Pass them on as a JSON object, and say whether they were whole."""


class _Group:
    def __init__(self, *parts: "Pattern") -> None:
        self.parts = parts


class Either(_Group):
    """One of its parts. We write the first."""


class Repeat(_Group):
    """Its parts in order, any number of times."""


class Call(_Group):
    """One call. Its NAME and its arguments belong to the same tool."""


class Tolerated(_Group):
    """What the parser understands, for replies with no grammar, and a grammar does not offer."""


Piece: TypeAlias = str | Run | Slot | Stop | Arguments | _Group
Pattern: TypeAlias = "Piece | tuple[Pattern, ...]"

MAY_END = Either((), Stop.END)


def maybe(*parts: Pattern) -> Either:
    return Either((), parts)


def loose(text: str) -> Pattern:
    """The text, with any spacing around JSON's punctuation and between tags."""
    parts: list[Pattern] = []
    for word in re.split(rf'({TAG.pattern}|(?<![\w])\s+|\s+(?![\w])|[{{}}\[\],]|(?<="):)', text):
        is_open = bool(parts) and not isinstance(parts[-1], Run)
        if word.isspace():
            parts.append(space(word))
        elif word:
            parts += [SPACE, word] if is_open else [word]
    return tuple(parts)


def pieces(pattern: Pattern) -> Iterator[Piece]:
    """The pieces that follow each other in a pattern."""
    if isinstance(pattern, tuple):
        for part in pattern:
            yield from pieces(part)
    elif isinstance(pattern, str):
        for part in filter(None, re.split(r"(\s*\n\s*)", pattern)):
            yield space(part) if "\n" in part else part
    else:
        yield pattern


def spell(pattern: Pattern, words: Mapping[Slot, str] = {}, arguments: Any = None) -> str:
    """The pattern as the family's template would write it."""

    def spelled(piece: Piece) -> str:
        match piece:
            case str():
                return piece
            case Run():
                return piece.spelling
            case Slot():
                return words[piece]
            case Arguments():
                return piece.spell(arguments)
            case Either():
                return spell(piece.parts[0], words, arguments)
            case Call():
                return spell(piece.parts, words, arguments)
        return ""

    return "".join(map(spelled, pieces(pattern)))


def fixed_text(pattern: Pattern) -> Iterator[str]:
    """Every string that a pattern can hold."""
    for piece in pieces(pattern):
        if isinstance(piece, str):
            yield piece
        elif isinstance(piece, Arguments):
            yield from piece.marks
        elif isinstance(piece, _Group) and not isinstance(piece, Tolerated):
            yield from fixed_text(piece.parts)
