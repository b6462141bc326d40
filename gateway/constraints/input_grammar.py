"""Reads a custom tool's Lark grammar or regular expression as a tree.

llguidance has compiled the grammar before it comes here, so the rules that it uses are sound.
"""

import json
import re
from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from llguidance import regex_to_lark

from gateway.constraints import budget
from gateway.constraints.patterns import (
    TIMES,
    Characters,
    Choice,
    Lexeme,
    Name,
    Node,
    Repeat,
    Series,
    exactly,
    joined,
    read_regex,
    times,
    with_flags,
)
from gateway.constraints.references import SchemaError
from gateway.errors import quoted


@dataclass(frozen=True)
class InputGrammar:
    syntax: Literal["lark", "regex"]
    definition: str

    @property
    def lark(self) -> str:
        if self.syntax == "regex":
            # As in Python and JSON Schema, \d is what people mean by a digit.
            return f"start: /{regex_to_lark(self.definition, 'dw')}/"
        return self.definition.removeprefix("\ufeff").replace("\r\n", "\n")


@dataclass
class Tree:
    definitions: dict[str, Node] = field(default_factory=dict)
    ignored: list[Node] = field(default_factory=list)


# What `%import common.NAME` stands for.
_INT, _EXP = "[0-9]+", "[eE][+-]?[0-9]+"
_DECIMAL = r"([0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = f"({_DECIMAL}({_EXP})?|{_INT}{_EXP})"
_NUMBERS = {"INT": _INT, "FLOAT": _FLOAT, "NUMBER": f"({_INT}|{_FLOAT})"}
COMMON = {
    **_NUMBERS,
    **{f"SIGNED_{name}": f"[+-]?{pattern}" for name, pattern in _NUMBERS.items()},
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "DECIMAL": _DECIMAL,
    "_EXP": _EXP,
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": r"\/\/.*",
    "SQL_COMMENT": "--.*",
    "C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/",
}
_NAME = re.compile(r"_?[A-Za-z][\w-]*")
_LARK_TOKEN = re.compile(
    r"""[ \t\r]+|(?:\#|//).*|(
        "(?:\\.|[^"\\])*"i? | /(?:\\.|[^/\\])+/[imslux]* | %?_?[A-Za-z][\w-]* | \d+
        | \.\. | -> | :: | \n | .
    )""",
    re.VERBOSE,
)


def read_tree(lark: str) -> Tree:
    """Raises SchemaError for what only llguidance has, such as `%json`."""
    try:
        return _LarkReader(lark).read()
    except (IndexError, TypeError, ValueError):
        raise SchemaError("a rule that `start` does not use is malformed") from None


class _LarkReader:
    def __init__(self, lark: str) -> None:
        self._tokens = deque[str]()
        for found in budget.each(_LARK_TOKEN.finditer(f"{lark}\n")):
            while found[1] == "|" and self._tokens[-1] == "\n":
                self._tokens.pop()
            self._tokens += filter(None, [found[1]])
        self._tree, self._in_rule = Tree(), False

    def read(self) -> Tree:
        while self._tokens:
            word = self._tokens.popleft()
            self._in_rule = word.islower() and word != "%ignore"
            if word == "%ignore":
                self._tree.ignored.append(self._choice())
            elif word == "%import":
                self._import()
            elif _NAME.fullmatch(word):
                self._expect(":")
                self._tree.definitions[word] = self._choice()
            elif word not in ("\n", "?", "!"):
                raise _unsupported(word)
        return self._tree

    def _take(self, *options: str) -> str | None:
        return self._tokens.popleft() if self._tokens[0] in options else None

    def _expect(self, token: str) -> None:
        if not self._take(token):
            raise _unsupported(self._tokens[0])

    def _import(self) -> None:
        words = [word for word in iter(self._tokens.popleft, "\n") if word not in ".(,)"][1:]
        names = {words[2]: words[0]} if "->" in words else {word: word for word in words}
        for name, original in names.items():
            if original not in COMMON:
                raise _unsupported(original)
            self._tree.definitions[name] = read_regex(COMMON[original], "")

    def _choice(self) -> Node:
        options = [self._series()]
        while self._take("|"):
            options.append(self._series())
        return joined(Choice, options)

    def _series(self) -> Node:
        parts = []
        while self._tokens[0] not in ("\n", "|", "->", ")", "]"):
            budget.check()
            parts.append(self._repeated(self._atom()))
        if self._take("->"):
            self._tokens.popleft()
        return joined(Series, parts)

    def _repeated(self, part: Node) -> Node:
        if mark := self._take(*TIMES):
            return Repeat(part, *TIMES[mark])
        if self._take("{"):
            return Repeat(part, *times("".join(iter(self._tokens.popleft, "}"))))
        if self._tokens[0] == "~" and self._tokens[1].isdigit() and self._take("~"):
            least = self._tokens.popleft()
            return Repeat(
                part, int(least), int(self._tokens.popleft() if self._take("..") else least)
            )
        return part

    def _atom(self) -> Node:
        if opener := self._take("(", "["):
            inner = self._choice()
            self._expect(")" if opener == "(" else "]")
            return inner if opener == "(" else Repeat(inner, 0, 1)
        token = self._tokens.popleft()
        if _NAME.fullmatch(token) and token.islower():
            return Name(token)
        terminal = self._terminal(token)
        return Lexeme(terminal) if self._in_rule else terminal

    def _terminal(self, token: str) -> Node:
        if token.startswith("/"):
            pattern, _, flags = token[1:].rpartition("/")
            return read_regex(pattern, with_flags("", flags))
        if token.startswith('"'):
            text = _string(token)
            if self._take(".."):
                return Characters(f"{exactly(text)}-{exactly(_string(self._tokens.popleft()))}")
            return Series([Characters(exactly(c), "i") for c in text]) if token[-1] == "i" else text
        if not _NAME.fullmatch(token):
            raise _unsupported(token)
        return Name(token)


def _string(token: str) -> str:
    """As in JSON, but for `\\x`."""
    as_json = re.sub(r"\\(.)", lambda m: r"\u00" if m[1] == "x" else m[0], token.removesuffix("i"))
    return str(json.loads(as_json))


def _unsupported(token: str) -> SchemaError:
    return SchemaError(f"{quoted(token)} is not supported there in a tool's grammar")
