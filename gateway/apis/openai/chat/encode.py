"""Words a chat reply: each choice's parts as chunks, and the same parts folded into a message."""

import secrets
from typing import Any

from backends.base import Candidate, Delta, TokenScore
from gateway.apis.openai.replies import token_text
from gateway.chat.plan import ChatPlan
from gateway.chat.reader import Part, ReplyReader
from schemas.openai.chat import (
    ChatChoice,
    ChatChunk,
    ChatCompletion,
    ChatDelta,
    ChatFinishReason,
    ChatLogprobs,
    ChunkChoice,
    ReplyMessage,
    TokenLogprob,
    TopLogprob,
)
from schemas.openai.tools import CalledFunction, FunctionDelta, ReplyToolCall, ToolCallDelta


class ChatDialect:
    id_prefix = "chatcmpl"

    def __init__(self, plan: ChatPlan, choices: int, wants_logprobs: bool) -> None:
        self._writers = [_ChoiceWriter(index, plan) for index in range(choices)]
        self._wants_logprobs = wants_logprobs
        self._may_call = bool(plan.shape.tools)

    @property
    def reasoning_tokens(self) -> int:
        return sum(writer.reasoning_tokens for writer in self._writers)

    def opening(self, index: int) -> ChunkChoice:
        # The SDK's helper would otherwise give "" as the content of a reply that only calls.
        content = None if self._may_call else ""
        return ChunkChoice(index=index, delta=ChatDelta(role="assistant", content=content))

    def pieces(self, delta: Delta) -> list[ChunkChoice]:
        return self._writers[delta.index].write(delta)

    def chunk(self, choices: list[ChunkChoice], **fields: Any) -> ChatChunk:
        return ChatChunk(choices=choices, **fields)

    def whole(self, choices: list[list[ChunkChoice]], **fields: Any) -> ChatCompletion:
        return ChatCompletion(choices=list(map(self._fold, choices)), **fields)

    def _fold(self, pieces: list[ChunkChoice]) -> ChatChoice:
        deltas, last = [piece.delta for piece in pieces], pieces[-1]
        calls = _fold_calls([call for delta in deltas for call in delta.tool_calls or []])
        older = [delta.function_call for delta in deltas if delta.function_call]
        content = "".join(delta.content or "" for delta in deltas)
        message = ReplyMessage(
            content=content or (None if calls or older else ""),
            reasoning_content="".join(delta.reasoning_content or "" for delta in deltas) or None,
            tool_calls=calls or None,
            function_call=_fold_function(older) if older else None,
        )
        entries = [entry for piece in pieces if piece.logprobs for entry in piece.logprobs.content]
        logprobs = ChatLogprobs(content=entries) if self._wants_logprobs else None
        assert last.finish_reason is not None
        return ChatChoice(
            index=last.index, message=message, logprobs=logprobs, finish_reason=last.finish_reason
        )


def _fold_calls(deltas: list[ToolCallDelta]) -> list[ReplyToolCall]:
    groups: dict[int, list[ToolCallDelta]] = {}
    for delta in deltas:
        groups.setdefault(delta.index, []).append(delta)
    return [
        ReplyToolCall(id=group[0].id or "", function=_fold_function([d.function for d in group]))
        for group in groups.values()
    ]


def _fold_function(deltas: list[FunctionDelta]) -> CalledFunction:
    return CalledFunction(name=deltas[0].name or "", arguments="".join(d.arguments for d in deltas))


class _ChoiceWriter:
    def __init__(self, index: int, plan: ChatPlan) -> None:
        self.reasoning_tokens = 0
        self._index = index
        self._is_legacy = plan.is_legacy
        self._reader = ReplyReader(plan.shape)
        self._calls = 0
        # These wait until it is known what kind of text their tokens made.
        self._scores: list[TokenScore] = []
        self._opening_tokens = 0

    def write(self, delta: Delta) -> list[ChunkChoice]:
        if delta == Delta(delta.index):
            return [ChunkChoice(index=self._index, delta=ChatDelta())]
        self._scores += delta.scores
        parts = self._read(delta)
        pieces = [ChunkChoice(index=self._index, delta=self._word(part)) for part in parts]
        if parts:
            scores, self._scores = self._scores, []
            for piece in pieces:
                if piece.delta.content and scores:
                    piece.logprobs = _logprobs(scores)
        if delta.finish_reason:
            reason: ChatFinishReason = delta.finish_reason
            if reason == "stop" and self._reader.calls_are_whole:
                reason = "function_call" if self._is_legacy else "tool_calls"
            pieces.append(ChunkChoice(index=self._index, delta=ChatDelta(), finish_reason=reason))
        return pieces

    def _read(self, delta: Delta) -> list[Part]:
        """Thinking's tokens are all those from the reply's start to the end of its closer."""
        reader = self._reader
        was_over = reader.has_thought and not reader.is_thinking
        parts = reader.feed(delta.text, last=delta.finish_reason is not None)
        if not was_over:
            self._opening_tokens += delta.tokens
            if reader.has_thought:
                self.reasoning_tokens = self._opening_tokens
        if reader.has_thought and not any(part.kind == "content" for part in parts):
            # Markers and the gap after them are no part of the content's logprobs.
            self._scores = self._scores if was_over and delta.text.strip("\n") else []
        return parts

    def _word(self, part: Part) -> ChatDelta:
        if part.kind == "content":
            return ChatDelta(content=part.text)
        if part.kind == "reasoning":
            return ChatDelta(reasoning_content=part.text)
        opens = part.kind == "call"
        self._calls += opens
        function = (
            FunctionDelta(name=part.text, arguments="")
            if opens
            else FunctionDelta(arguments=part.text)
        )
        if self._is_legacy:
            return ChatDelta(function_call=function)
        call = ToolCallDelta(index=self._calls - 1, function=function)
        if opens:
            call.id, call.type = f"call_{secrets.token_hex(12)}", "function"
        return ChatDelta(tool_calls=[call])


def _logprobs(scores: list[TokenScore]) -> ChatLogprobs:
    content = [
        TokenLogprob(**_fields(score), top_logprobs=[TopLogprob(**_fields(c)) for c in score.top])
        for score in scores
        if score.shown
    ]
    return ChatLogprobs(content=content)


def _fields(token: TokenScore | Candidate) -> dict[str, Any]:
    return {"token": token_text(token.piece), "logprob": token.logprob, "bytes": list(token.piece)}
