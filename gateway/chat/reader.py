"""Splits one choice's text into reasoning, content and tool calls as it arrives."""

from dataclasses import dataclass
from typing import Literal

from gateway.chat.cursor import Cursor, Reading
from gateway.chat.formats.base import ToolFormat, Tools
from gateway.chat.thinking import State, Thinking

Kind = Literal["reasoning", "content", "call", "arguments"]


@dataclass(frozen=True)
class Part:
    kind: Kind
    # For a call, the tool's name.
    text: str


@dataclass(frozen=True)
class ReplyShape:
    """What a reply may hold."""

    thinking: Thinking
    thinking_state: State
    tool_format: ToolFormat
    tools: Tools
    # True if its content is held to a schema or a grammar, and so is not ours to search.
    has_answer: bool


class ReplyReader:
    def __init__(self, shape: ReplyShape) -> None:
        self.is_thinking = shape.thinking_state == "open"
        self.has_thought = False
        self.calls_are_whole = False
        self._shape = shape
        self._cursor = Cursor()
        self._parts: list[Part] = []
        self._reading = self._read()

    def feed(self, text: str, *, last: bool = False) -> list[Part]:
        self._cursor.text += text
        self._cursor.ended = last
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def open_call(self, name: str) -> None:
        self._add("call", name)

    def arguments(self, text: str) -> None:
        self._add("arguments", text)

    def _content(self, text: str) -> None:
        self._add("content", text)

    def _add(self, kind: Kind, text: str) -> None:
        if text and kind != "call" and self._parts and self._parts[-1].kind == kind:
            self._parts[-1] = Part(kind, self._parts[-1].text + text)
        elif text:
            self._parts.append(Part(kind, text))

    def _read(self) -> Reading[None]:
        shape, cursor = self._shape, self._cursor
        yield from self._read_thinking()
        if shape.tools and (yield from self._read_up_to_calls()):
            self.calls_are_whole = yield from shape.tool_format.read(cursor, shape.tools, self)
        else:
            yield from cursor.until(None, self._content)

    def _read_thinking(self) -> Reading[None]:
        shape, cursor, style = self._shape, self._cursor, self._shape.thinking
        may_open = shape.thinking_state == "may" or not shape.has_answer
        if may_open and not self.is_thinking:
            openers = [space + style.opener for space in LEADING_SPACES]
            self.is_thinking = bool((yield from cursor.take(openers)))
        if self.is_thinking:
            self.has_thought = True
            yield from cursor.skip("\n", 2)
            yield from cursor.until(
                style.closer, lambda text: self._add("reasoning", text), trim=True
            )
            self.is_thinking = False
            yield from cursor.skip("\n", len(style.gap))

    def _read_up_to_calls(self) -> Reading[bool]:
        shape, cursor, form = self._shape, self._cursor, self._shape.tool_format
        if form.follows_text and not shape.has_answer:
            return (yield from cursor.until(form.opener, self._content, trim=True))
        if form.opener:
            return bool((yield from cursor.take([form.opener])))
        # With no opener, only a whole head tells a call from an answer that is JSON too.
        tagged = yield from cursor.take(form.markers)
        head = yield from cursor.take(form.first + name + form.middle for name in shape.tools)
        cursor.text = (head or "") + cursor.text
        return bool(head or tagged) or (not shape.has_answer and cursor.text.startswith("{"))


# What a model may write before it opens its thinking.
LEADING_SPACES = ("", " ", "\n", "\n\n")
