"""Turns the deltas of one choice of a chat into events."""

import secrets

from backends.base import Delta, TokenScore
from gateway.chat.events import (
    ArgumentsDelta,
    CallStart,
    ChoiceEvent,
    Finish,
    ReasoningDelta,
    TextDelta,
)
from gateway.chat.reader import Part, ReplyReader, ReplyShape


class ChatParser:
    def __init__(self, shape: ReplyShape) -> None:
        self.reasoning_tokens = 0
        self._reader = ReplyReader(shape)
        # These wait until it is known what kind of text their tokens made.
        self._scores: list[TokenScore] = []
        self._opening_tokens = 0

    def parse(self, delta: Delta) -> list[ChoiceEvent]:
        self._scores += delta.scores
        events = [self._event(delta.index, part) for part in self._read(delta)]
        if events:
            self._scores = []
        if reason := delta.finish_reason:
            has_called = reason == "stop" and self._reader.calls_are_whole
            events.append(Finish(delta.index, "tool_calls" if has_called else reason, delta.stop))
        return events

    def _read(self, delta: Delta) -> list[Part]:
        """Thinking's tokens are all those from the reply's start to the end of its closer."""
        reader = self._reader
        was_over, frames = reader.has_thought and not reader.is_thinking, reader.frames
        parts = reader.feed(delta.text, last=delta.finish_reason is not None)
        if not was_over:
            self._opening_tokens += delta.tokens
            if reader.has_thought:
                self.reasoning_tokens = self._opening_tokens
        # Markers and the gap after them are no part of the content's logprobs.
        is_gap = reader.has_thought and not (was_over and delta.text.strip("\n"))
        if (is_gap or reader.frames > frames) and all(part.kind != "content" for part in parts):
            self._scores = []
        return parts

    def _event(self, choice: int, part: Part) -> ChoiceEvent:
        if part.kind == "content":
            return TextDelta(choice, part.text, self._scores)
        if part.kind == "call":
            return CallStart(choice, f"call_{secrets.token_hex(12)}", part.text)
        return (ReasoningDelta if part.kind == "reasoning" else ArgumentsDelta)(choice, part.text)
