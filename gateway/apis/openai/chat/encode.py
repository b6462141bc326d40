"""From events to the choices of a chat completion, whole or in chunks."""

from collections import Counter
from typing import Any

from pydantic import BaseModel

from backends.base import Candidate, TokenScore
from gateway.apis.openai.replies import token_text
from gateway.chat import events
from gateway.chat.conversation import Conversation
from gateway.chat.custom_tools import InputReader, whole_input
from gateway.constraints import budget
from schemas.openai.chat import (
    ChatChoice,
    ChatChunk,
    ChatCompletion,
    ChatDelta,
    ChatLogprobs,
    ChunkChoice,
    ReplyMessage,
    TokenLogprob,
    TopLogprob,
)
from schemas.openai.tools import (
    CalledCustom,
    CalledFunction,
    CustomCallDelta,
    CustomDelta,
    FunctionDelta,
    ReplyCustomCall,
    ReplyToolCall,
    ToolCallDelta,
)


class ChatEncoder:
    id_prefix = "chatcmpl"
    whole_type: type[BaseModel] = ChatCompletion
    chunk_type: type[BaseModel] = ChatChunk

    def __init__(self, conversation: Conversation, is_legacy: bool) -> None:
        """`is_legacy` answers a request that had `functions` with a `function_call`."""
        self._wants_logprobs = conversation.settings.logprobs is not None
        self._may_call = bool(conversation.tools) and conversation.tool_choice.mode != "none"
        self._is_legacy = is_legacy
        self._calls = Counter[int]()
        self._custom = {tool.name for tool in conversation.tools if tool.is_custom}
        # For each choice whose last call is of a custom tool.
        self._inputs: dict[int, InputReader] = {}

    def whole(self, index: int, choice: events.Choice) -> ChatChoice:
        calls = [self._whole_call(call, "".join(pieces)) for call, pieces in choice.calls]
        older = [call.function for call in calls if isinstance(call, ReplyToolCall)]
        message = ReplyMessage(
            content="".join(choice.texts) or (None if calls else ""),
            reasoning_content="".join(choice.thoughts) or None,
            tool_calls=calls if calls and not self._is_legacy else None,
            function_call=older[0] if older and self._is_legacy else None,
        )
        logprobs = _logprobs(choice.scores) if self._wants_logprobs else None
        return ChatChoice(
            index=index, message=message, logprobs=logprobs, **self._ending(choice.finish)
        )

    def opening(self, index: int) -> ChunkChoice:
        # The SDK's helper would otherwise give "" as the content of a reply that only calls.
        content = None if self._may_call else ""
        return ChunkChoice(index=index, delta=ChatDelta(role="assistant", content=content))

    def piece(self, event: events.ChoiceEvent) -> ChunkChoice:
        index = event.choice
        match event:
            case events.TextDelta(text=text, scores=scores):
                logprobs = _logprobs(scores) if scores else None
                return ChunkChoice(index=index, delta=ChatDelta(content=text), logprobs=logprobs)
            case events.ReasoningDelta(text=text):
                return ChunkChoice(index=index, delta=ChatDelta(reasoning_content=text))
            case events.CallStart():
                return self._start(event)
            case events.ArgumentsDelta(text=text) if index in self._inputs:
                return self._custom_call(index, CustomDelta(input=self._inputs[index].feed(text)))
            case events.ArgumentsDelta(text=text):
                return self._call(index, FunctionDelta(arguments=text))
        assert isinstance(event, events.Finish)
        return ChunkChoice(index=index, delta=ChatDelta(), **self._ending(event))

    def empty(self, index: int) -> ChunkChoice:
        return ChunkChoice(index=index, delta=ChatDelta())

    def _whole_call(self, call: events.CallStart, text: str) -> ReplyToolCall | ReplyCustomCall:
        if call.name in self._custom:
            custom = CalledCustom(name=call.name, input=whole_input(text))
            return ReplyCustomCall(id=call.id, custom=custom)
        return ReplyToolCall(id=call.id, function=CalledFunction(name=call.name, arguments=text))

    def _start(self, call: events.CallStart) -> ChunkChoice:
        index = call.choice
        self._calls[index] += 1
        if call.name in self._custom:
            self._inputs[index] = InputReader()
            return self._custom_call(index, CustomDelta(name=call.name), id=call.id, type="custom")
        self._inputs.pop(index, None)
        return self._call(index, FunctionDelta(name=call.name), id=call.id, type="function")

    def _custom_call(self, index: int, custom: CustomDelta, **opening: Any) -> ChunkChoice:
        call = CustomCallDelta(index=self._calls[index] - 1, custom=custom, **opening)
        return ChunkChoice(index=index, delta=ChatDelta(tool_calls=[call]))

    def _call(self, index: int, function: FunctionDelta, **opening: Any) -> ChunkChoice:
        if self._is_legacy:
            return ChunkChoice(index=index, delta=ChatDelta(function_call=function))
        call = ToolCallDelta(index=self._calls[index] - 1, function=function, **opening)
        return ChunkChoice(index=index, delta=ChatDelta(tool_calls=[call]))

    def _ending(self, finish: events.Finish) -> dict[str, Any]:
        is_older = self._is_legacy and finish.reason == "tool_calls"
        reason = "function_call" if is_older else finish.reason
        return {"finish_reason": reason, "reasoning_cut": finish.thought_cut}


def token_logprobs(scores: list[TokenScore]) -> list[TokenLogprob]:
    return [
        TokenLogprob(*_fields(score), [TopLogprob(*_fields(each)) for each in score.top])
        for score in budget.each(scores)
        if score.shown
    ]


def _logprobs(scores: list[TokenScore]) -> ChatLogprobs:
    return ChatLogprobs(content=token_logprobs(scores))


def _fields(token: TokenScore | Candidate) -> tuple[str, Any, list[int]]:
    return token_text(token.piece), token.logprob, list(token.piece)
