"""Reads values in Python's notation, in JSON or in Gemma's, and passes them on as JSON."""

import json
import re
import sys
from collections.abc import Sequence

from gateway.chat.cursor import Cursor, Reading, Sink

CONSTANTS = {word: word for word in ("true", "false", "null")}
CONSTANTS |= {"True": "true", "False": "false", "None": "null"}

_SPACE, _WORD = re.compile(r"\s*"), re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_ESCAPES = dict(zip("ntrbf\\'\"/\n", [*"\n\t\r\b\f\\'\"/", ""], strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def in_string(sink: Sink) -> Sink:
    return lambda text: sink(json.dumps(text, ensure_ascii=False)[1:-1])


class Transcoder:
    """Its methods say whether what they read was whole. A stack takes the place of recursion."""

    def __init__(self, cursor: Cursor, sink: Sink, quote: str = "") -> None:
        self._cursor, self._sink, self._quote = cursor, sink, quote
        self._quotes = (*filter(None, [quote]), '"', "'")

    def members(self, assign: str, closer: str, odd_keys: Sequence[str]) -> Reading[bool]:
        """Up to `closer`, which is left. `odd_keys` are those that have punctuation in them."""
        separator, odd = "", sorted((key + assign for key in odd_keys), key=len, reverse=True)
        self._sink("{")
        while (following := (yield from self._next())) != closer:
            self._sink(separator if following else "")
            if key := (yield from self._cursor.take(*odd)):
                self._sink(f"{json.dumps(key.removesuffix(assign), ensure_ascii=False)}: ")
            elif not (yield from self._key(assign)):
                return False
            if not (yield from self.value()):
                return False
            separator = ", "
        self._sink("}")
        return True

    def value(self) -> Reading[bool]:
        closers: list[str] = []
        while True:
            yield from self._cursor.span(_SPACE)
            if opener := (yield from self._cursor.take("{", "[")):
                self._sink(opener)
                closers.append("}" if opener == "{" else "]")
            elif not (yield from self._scalar()):
                return False
            while closers and (yield from self._next()) == closers[-1]:
                self._cursor.read(1)
                self._sink(closers.pop())
                opener = None
            if not closers:
                return True
            self._sink("" if opener or not (yield from self._cursor.peek(1)) else ", ")
            if closers[-1] == "}" and not (yield from self._key(":")):
                return False

    def _next(self) -> Reading[str]:
        """The character after any comma."""
        yield from self._cursor.span(_SPACE)
        yield from self._cursor.take(",")
        yield from self._cursor.span(_SPACE)
        return (yield from self._cursor.peek(1))

    def _key(self, assign: str) -> Reading[bool]:
        parts: list[str] = []
        if quote := (yield from self._cursor.take(*self._quotes)):
            yield from self._string(quote)
        if not (yield from self._cursor.until(assign, parts.append)):
            return False
        self._sink(": " if quote else f"{json.dumps(''.join(parts).strip(), ensure_ascii=False)}: ")
        return True

    def _scalar(self) -> Reading[bool]:
        if quote := (yield from self._cursor.take(*self._quotes)):
            return (yield from self._string(quote))
        if word := (yield from self._cursor.span(_WORD)):
            self._sink(word if _NUMBER.fullmatch(word) else CONSTANTS.get(word) or json.dumps(word))
        return bool(word)

    def _string(self, quote: str) -> Reading[bool]:
        marks = (quote,) if quote == self._quote else (quote, "\\")
        self._sink('"')
        while (yield from self._cursor.before(marks, in_string(self._sink))):
            if (yield from self._cursor.take(quote)):
                self._sink('"')
                return True
            yield from self._escape()
        return False

    def _escape(self) -> Reading[None]:
        cursor, write = self._cursor, in_string(self._sink)
        letter = yield from cursor.peek(1, 1)
        count = _HEX_DIGITS.get(letter, 0)
        digits = yield from cursor.peek(count, 2)
        if count and re.fullmatch(f"[0-9a-fA-F]{{{count}}}", digits):
            cursor.read(2 + count)
            code = min(int(digits, 16), sys.maxunicode)
            # Half of a surrogate pair can be passed on only as an escape.
            self._sink(json.dumps(chr(code), ensure_ascii=0xD800 <= code < 0xE000)[1:-1])
        elif letter in _ESCAPES:
            write(_ESCAPES[cursor.read(2)[1]])
        else:
            write(cursor.read(1))
