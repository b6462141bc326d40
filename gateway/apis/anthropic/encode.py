"""Builds a message from the core's events, with an event of Anthropic's for each change."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

from pydantic import BaseModel
from pydantic_core import from_json

from gateway.apis.anthropic.errors import word_error
from gateway.apis.anthropic.signatures import sign
from gateway.chat import events
from gateway.errors import GatewayError
from gateway.http.errors import status_of
from gateway.http.replies import ServerSentEvents
from schemas.anthropic.replies import (
    AnthropicError,
    AssistantMessage,
    MessageEnding,
    MessageEvent,
    MessageUsage,
    ReplyBlock,
    StopReason,
    TextBlock,
    ThinkingBlock,
    ThinkingTokens,
    ToolUseBlock,
)

# What the caller gets of a thought: its text, a block that only carries it, or nothing.
Thoughts = Literal["shown", "omitted", "dropped"]

_STOP_REASONS: dict[events.FinishReason, StopReason] = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}
# For each kind of block, the type of its deltas and the field that has their text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class MessageEncoder(ServerSentEvents):
    def __init__(
        self, message: AssistantMessage, thoughts: Thoughts, max_tokens: int, context: int | None
    ) -> None:
        self.message = message
        self._thoughts, self._max_tokens, self._context = thoughts, max_tokens, context
        self._events: list[BaseModel] = []
        self._open: ReplyBlock | None = None
        self._texts: list[str] = []
        self._emit("message_start", message=message.model_dump())

    def encode(self, step: Sequence[events.Event]) -> list[BaseModel]:
        for event in step:
            self._read(event)
        encoded, self._events = self._events, []
        return encoded

    def heartbeat(self) -> list[BaseModel]:
        return [MessageEvent(type="ping")]

    def frame(self, message: BaseModel) -> str:
        assert isinstance(message, MessageEvent | AnthropicError)
        return f"event: {message.type}\n{super().frame(message)}"

    def failure(self, error: GatewayError) -> list[BaseModel]:
        return [word_error(error, status_of(error))[1]]

    def _read(self, event: events.Event) -> None:
        match event:
            case events.TextDelta(text=text) if text:
                self._write(TextBlock, text)
            case events.ReasoningDelta(text=text) if text and self._thoughts != "dropped":
                self._write(ThinkingBlock, text)
            case events.CallStart():
                self._begin(ToolUseBlock(id=event.id, name=event.name))
            case events.ArgumentsDelta():
                self._add(event.text)
            case events.Finish():
                self._close()
                stop = event.stop if event.reason == "stop" else None
                self.message.stop_reason = "stop_sequence" if stop else _STOP_REASONS[event.reason]
                self.message.stop_sequence = stop
            case events.Usage():
                self._end(event)

    def _write(self, kind: type[TextBlock | ThinkingBlock], text: str) -> None:
        if not isinstance(self._open, kind):
            self._begin(kind())
        self._add(text)

    def _begin(self, block: ReplyBlock) -> None:
        self._close()
        self.message.content.append(block)
        self._open, self._texts = block, []
        self._about_block("start", content_block=block.model_dump())

    def _add(self, text: str) -> None:
        assert self._open is not None
        self._texts.append(text)
        if self._open.type != "thinking" or self._thoughts == "shown":
            kind, field = _DELTAS[self._open.type]
            self._about_block("delta", delta={"type": kind, field: text})

    def _close(self) -> None:
        block, text = self._open, "".join(self._texts)
        match block:
            case None:
                return
            case TextBlock():
                block.text = text
            case ToolUseBlock():
                block.input = _input(text)
            case ThinkingBlock():
                block.thinking, hidden = (text, "") if self._thoughts == "shown" else ("", text)
                block.signature = signature = sign(hidden)
                self._about_block(
                    "delta", delta={"type": "signature_delta", "signature": signature}
                )
        self._about_block("stop")
        self._open = None

    def _end(self, usage: events.Usage) -> None:
        message, written = self.message, usage.completion_tokens
        is_full = self._context and usage.prompt_tokens + written >= self._context
        if message.stop_reason == "max_tokens" and is_full and written < self._max_tokens:
            message.stop_reason = "model_context_window_exceeded"
        message.usage = MessageUsage(
            input_tokens=usage.prompt_tokens - usage.cached_tokens,
            cache_read_input_tokens=usage.cached_tokens,
            output_tokens=written,
            output_tokens_details=ThinkingTokens(thinking_tokens=usage.reasoning_tokens),
            estimated=usage.estimated or None,
        )
        message.timings, message.dropped = usage.timings, usage.dropped
        ending = message.model_dump(include=set(MessageEnding.model_fields))
        totals = message.model_dump(include={"usage", "timings", "dropped"})
        self._emit("message_delta", delta=ending, **totals)
        self._emit("message_stop")

    def _about_block(self, what: str, **fields: Any) -> None:
        self._emit(f"content_block_{what}", index=len(self.message.content) - 1, **fields)

    def _emit(self, kind: str, **fields: Any) -> None:
        self._events.append(MessageEvent(type=kind, **fields))


def _input(arguments: str) -> dict[str, Any]:
    """Of a call that was cut short, the arguments that are whole, as the SDK reads a stream."""
    with suppress(ValueError):
        value = from_json(arguments.strip() or "{}", allow_inf_nan=False, allow_partial=True)
        if isinstance(value, dict):
            return value
    return {"invalid_arguments": arguments}
