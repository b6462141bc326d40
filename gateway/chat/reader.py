"""Splits one choice's text into reasoning, content and tool calls as it arrives."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from gateway.chat.cursor import Cursor, Reading, Sink
from gateway.chat.formats.base import ToolFormat
from gateway.chat.formats.layout import Layout, graph_of
from gateway.chat.syntax.frames import Frame, Words, find_frame
from gateway.chat.syntax.graph import Node, link
from gateway.chat.syntax.pieces import NAME, TAG, Arguments, Stop
from gateway.chat.syntax.signature import Tools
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
    must_call: bool = False
    parallel: bool = True
    # Whether the prompt has opened the reply's text.
    in_text: bool = False
    # Whether the prompt holds some of the thought or text, so that the reply's spacing counts.
    continues: bool = False

    @cached_property
    def layout(self) -> Layout:
        return Layout(
            self.tool_format,
            self.thinking,
            self.thinking_state,
            self.in_text,
            bool(self.tools),
            self.must_call,
            self.parallel,
            self.has_answer,
        )

    @property
    def thought_ends(self) -> tuple[str, ...]:
        """The closer, and whatever else the model may end a thought with."""
        return link(self.layout.thought_exits()).openers

    @cached_property
    def words(self) -> Words:
        return {NAME: sorted(self.tools)}


class _Prose:
    """Holds white space back until it is known not to be the gap before a marker."""

    def __init__(self, sink: Sink) -> None:
        self.has_begun = False
        # The characters to drop from the start of what comes next.
        self.skipped = ""
        self.held: list[str] = []
        self._sink = sink

    def write(self, text: str) -> None:
        if text := text.lstrip(self.skipped):
            self.skipped, body = "", text.rstrip()
            if body:
                self.flush()
                self._sink(body)
                self.has_begun = True
            self.held.append(text[len(body) :])

    def write_now(self, text: str) -> None:
        self.write(text)
        self.flush()

    def flush(self) -> None:
        self._sink("".join(self.held))
        self.held = []


class ReplyReader:
    def __init__(self, shape: ReplyShape) -> None:
        self.is_thinking = shape.thinking_state == "open"
        self.has_thought = False
        self.calls_are_whole = False
        # How many stretches of the format's own text have been read.
        self.frames = 0
        # Whether the text has departed from the format, so that the rest was passed on as it is.
        self.has_strayed = False
        self._shape = shape
        self._cursor = Cursor()
        self._parts: list[tuple[Kind, list[str]]] = []
        self._thought = _Prose(lambda text: self._add("reasoning", text))
        self._content = _Prose(lambda text: self._add("content", text))
        self._name: str | None = None
        # The arguments of a call that has not yet named its tool.
        self._early: list[str] = []
        self._has_called = False
        self._reading = self._read()

    def feed(self, text: str, *, last: bool = False) -> list[Part]:
        self._cursor.add(text, last=last)
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return [Part(kind, "".join(texts)) for kind, texts in parts]

    def _add(self, kind: Kind, text: str) -> None:
        if text and kind != "call" and self._parts and self._parts[-1][0] == kind:
            self._parts[-1][1].append(text)
        elif text:
            self._parts.append((kind, [text]))

    def _read(self) -> Reading[None]:
        shape = self._shape
        if shape.thinking_state == "closed" and not (shape.continues or shape.has_answer):
            self._content.skipped = "\n"
        frame = yield from self._frame(graph_of(shape.layout))
        while frame and frame.stop.piece is not Stop.END:
            frame = yield from self._go_on(frame.stop)
        self.has_strayed = frame is None and bool((yield from self._cursor.peek(1)))
        yield from self._cursor.before((), self._content.write)
        if self.is_thinking:
            self._thought.flush()
        elif not self._has_called:
            self._content.flush()

    def _go_on(self, stop: Node) -> Reading[Frame | None]:
        """Read what a stop stands for, and the frame after it."""
        self.is_thinking = stop.piece is Stop.THOUGHT
        if isinstance(stop.piece, Arguments):
            yield from self._read_arguments(stop.piece)
        elif stop.piece is Stop.CALL_END:
            self._end_call()
        elif stop.piece is Stop.THOUGHT:
            self._begin_thought()
            return (yield from self._read_text(stop.next, self._thought.write))
        elif stop.piece is Stop.IGNORED:
            return (yield from self._read_text(stop.next, lambda _: None))
        elif stop.piece is not Stop.PAUSE:
            may_wait = stop.piece is not Stop.ANSWER and (self._shape.tools or self._has_called)
            write = self._content.write if may_wait else self._content.write_now
            return (yield from self._read_text(stop.next, write))
        return (yield from self._frame(stop.next))

    def _begin_thought(self) -> None:
        is_continued = self._shape.continues and not self.frames
        self._thought.held = ["\n"] if self._thought.has_begun else []
        self._thought.skipped = "" if is_continued else "\n"
        self._content.skipped = "" if self._shape.has_answer else "\n"
        self.has_thought = True

    def _read_arguments(self, syntax: Arguments) -> Reading[None]:
        # Only JSON comes before a name, and it is read alike for every tool.
        tools = self._shape.tools
        tool = tools[self._name or next(iter(tools))]
        if self._name:
            self._add("call", self._name)
        sink = (lambda text: self._add("arguments", text)) if self._name else self._early.append
        self.calls_are_whole, self._has_called = False, True
        is_whole = yield from syntax.read(self._cursor, tool, sink)
        self.calls_are_whole = is_whole and self._name is not None
        if self._cursor.ended and not is_whole:
            yield from self._cursor.before((), lambda _: None)
        if not self._content.has_begun:
            self._content.held, self._content.skipped = [], " \t\r\n"

    def _end_call(self) -> None:
        if self._early and self._name:
            self._add("call", self._name)
            self._add("arguments", "".join(self._early))
            self.calls_are_whole = True
        self._name, self._early = None, []

    def _read_text(self, exits: Node, sink: Sink) -> Reading[Frame | None]:
        while True:
            yield from self._cursor.before(exits.openers, sink)
            if not (yield from self._cursor.peek(1)):
                return None
            frame = yield from self._frame(exits)
            if frame and frame.length:
                return frame
            sink(self._cursor.read(1))

    def _frame(self, start: Node) -> Reading[Frame | None]:
        outcome = yield from find_frame(self._cursor, start, self._shape.words)
        frame, length = outcome.frame, outcome.frame.length if outcome.frame else 0
        if outcome.unfinished and _is_cut_frame(outcome.unfinished[length:]):
            length = len(outcome.unfinished)
        self._cursor.read(length)
        self.frames += bool(length)
        self._name = frame.slots.get(NAME, self._name) if frame else None
        return frame


def _is_cut_frame(text: str) -> bool:
    """Whether text that could have become a frame is too like one to pass on. `a <` is not."""
    text = text.strip()
    return bool(TAG.search(text)) or (len(text) > 3 and text.startswith(("<", "]<", "to=")))
