"""The parts of a grammar as a tree, and a reader of regular expressions in Rust's syntax."""

import re
from collections import deque
from dataclasses import dataclass

from gateway.constraints import budget
from gateway.constraints.references import SchemaError
from gateway.errors import quoted


@dataclass(frozen=True)
class Characters:
    """One character. The pattern can stand inside a class."""

    pattern: str
    flags: str = ""


@dataclass(frozen=True)
class Name:
    name: str


@dataclass(frozen=True, eq=False)
class Series:
    parts: list["Node"]


@dataclass(frozen=True, eq=False)
class Choice:
    parts: list["Node"]


@dataclass(frozen=True, eq=False)
class Repeat:
    part: "Node"
    least: int
    most: int | None


@dataclass(frozen=True, eq=False)
class Lexeme:
    """A terminal, a string or a pattern where a rule uses it. What is ignored may follow it."""

    part: "Node"


Node = str | Characters | Name | Series | Choice | Repeat | Lexeme


TIMES = {"?": (0, 1), "*": (0, None), "+": (1, None)}
_REGEX_TOKEN = re.compile(
    r"""\(\?P?<[^>]*> | \(\?[a-zA-Z-]*[:)] | (?:[?*+]|\{[\d,\s]+\})\??
    | \[:\^?[a-z]+:\] | \[\^?\]?
    | \\[xuUpP]\{[^}]*\} | \\x.. | \\u.{4} | \\U.{8} | \\[pP]. | \\. | .""",
    re.VERBOSE | re.DOTALL,
)


def read_regex(pattern: str, flags: str) -> Node:
    return _group(deque([*budget.each(_REGEX_TOKEN.findall(pattern)), ")"]), flags)


def _group(tokens: deque[str], flags: str) -> Node:
    """Up to and with its closing bracket."""
    options: list[list[Node]] = [[]]
    for token in budget.each(iter(tokens.popleft, ")")):
        parts = options[-1]
        if token == "|":
            options.append([])
        elif token.startswith("(?") and token.endswith(")"):
            flags = with_flags(flags, token[2:-1])
        elif token.startswith("("):
            own = token[2:-1] if token.endswith(":") else ""
            parts.append(_group(tokens, with_flags(flags, own)))
        elif token[0] in "?*+{":
            counts = TIMES.get(token[0]) or times(token.strip("{}?"))
            parts.append(Repeat(parts.pop(), *counts))
        else:
            parts.append(_character(token, tokens, flags))
    return joined(Choice, [joined(Series, parts) for parts in options])


def _character(token: str, tokens: deque[str], flags: str) -> Node:
    kept = "i" * ("i" in flags)
    if token in ("^", "$", r"\A", r"\z"):
        return ""
    if token == ".":
        return Characters(r"\s\S" if "s" in flags else r"[^\n]")
    if token.startswith("[:"):
        # It names a set, such as the letters, only inside another class.
        return Characters(token[1:-1].replace(":", exactly(":")), kept)
    if token.startswith("["):
        inside, depth = [token], 1
        while depth:
            inside.append(token := tokens.popleft())
            depth += (token[0] == "[" and not token.startswith("[:")) - (token == "]")
        return Characters("".join(inside), kept)
    if len(token) == 2 and not token[1].isalnum():
        token = token[1]
    if len(token) > 1:
        return Characters(token, kept)
    return Characters(exactly(token), kept) if kept else token


def with_flags(flags: str, change: str) -> str:
    added, _, removed = change.partition("-")
    if set(added) - set("isumU") or "u" in removed:
        raise SchemaError(f"the flags {quoted(change)} of a pattern are not supported")
    return "".join(set(flags + added) - set(removed))


def times(text: str) -> tuple[int, int | None]:
    least, comma, most = (each.strip() for each in text.partition(","))
    return int(least or 0), int(most or least) if most or not comma else None


def exactly(character: str) -> str:
    return f"\\x{{{ord(character):x}}}"


def joined(kind: type[Series | Choice], parts: list[Node]) -> Node:
    return parts[0] if len(parts) == 1 else kind(parts)
