"""Words a reply's events as Ollama does: text as it comes, and each tool call once it is whole."""

from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from backends.base import Candidate, TokenScore
from gateway.apis.ollama.history import pack
from gateway.chat.conversation import Message, Text
from gateway.chat.events import ArgumentsDelta, Choice, Finish, Usage
from gateway.chat.json_text import read_json
from gateway.constraints import budget
from gateway.inference.attempt import Attempt
from gateway.inference.generation import Generation
from schemas.ollama.generation import (
    Alternative,
    ChatLine,
    GenerateLine,
    Line,
    Logprob,
    ModelMessage,
    WholeCall,
    WholeFunction,
)

# Makes a route's line from what the model said, and the line's other fields.
Shape = Callable[..., Line]


def chat_line(said: ModelMessage, **fields: Any) -> Line:
    return ChatLine(message=said, **fields)


def generate_line(said: ModelMessage, **fields: Any) -> Line:
    return GenerateLine(response=said.content, thinking=said.thinking, **fields)


def nanoseconds(seconds: float) -> int:
    """Never 0, since clients divide by it."""
    return max(1, round(seconds * 1e9))


class Encoder:
    def __init__(
        self, shape: Shape, model: str, attempt: Attempt, history: list[Message] | None = None
    ) -> None:
        """With a `history`, the last line has it and the reply as its `context`."""
        self._line, self._attempt, self._history = partial(shape, model=model), attempt, history
        self._began_seconds = attempt.context.seconds
        self._texts: list[str] = []
        self._calls = 0

    async def whole(self, generation: Generation) -> str:
        [choice], usage = await generation.whole()
        work = partial(self._last, choice, usage)
        if generation.has_scores:
            return await self._attempt.encode(lambda: work().model_dump_json())
        return work().model_dump_json()

    async def steps(self, generation: Generation) -> AsyncIterator[list[Line]]:
        unsent = Choice()
        async for events in generation.steps:
            lines: list[Line] = []
            for event in events:
                if isinstance(event, Usage):
                    lines.append(self._last(unsent, event))
                    continue
                if unsent.calls and not isinstance(event, ArgumentsDelta):
                    unsent.finish = event if isinstance(event, Finish) else Finish(0, "stop")
                    lines.append(self._piece(unsent))
                    unsent = Choice()
                unsent.add(event)
                if unsent.texts or unsent.thoughts:
                    lines.append(self._piece(unsent))
                    unsent = Choice()
            yield lines

    def heartbeat(self) -> list[Line]:
        """A line with no text, since clients fail on a blank one."""
        return [self._line(ModelMessage())]

    def _piece(self, part: Choice, **fields: Any) -> Line:
        logprobs = [_logprob(score) for score in budget.each(part.scores) if score.shown]
        return self._line(self._said(part), logprobs=logprobs or None, **fields)

    def _last(self, part: Choice, usage: Usage) -> Line:
        reason = "stop" if part.finish.reason == "tool_calls" else part.finish.reason
        line = self._piece(part, done=True, done_reason=reason, **self._totals(usage))
        if self._history and isinstance(line, GenerateLine):
            answer = Message("assistant", [Text("".join(self._texts))])
            line.context = pack(
                [*self._history, answer], usage.dropped.messages if usage.dropped else 0
            )
        return line

    def _said(self, part: Choice) -> ModelMessage:
        text, calls = "".join(part.texts), []
        for start, pieces in part.calls:
            written = "".join(pieces)
            is_cut = part.finish.reason == "length" and start is part.calls[-1][0]
            if (arguments := _object(written if is_cut else written or "{}")) is not None:
                function = WholeFunction(index=self._calls, name=start.name, arguments=arguments)
                calls.append(WholeCall(id=start.id, function=function))
                self._calls += 1
            elif not is_cut:
                # A stop string ended it, or an upstream wrote it badly. Only text can carry that.
                text += f"{start.name} {written}"
        self._texts += [text] if self._history else []
        thinking = "".join(part.thoughts) or None
        return ModelMessage(content=text, thinking=thinking, tool_calls=calls or None)

    def _totals(self, usage: Usage) -> dict[str, Any]:
        context = self._attempt.context
        lead = context.work.lead_seconds if context.work else 0.0
        if timings := usage.timings:
            reading, writing = timings.prompt_ms / 1000, timings.generation_ms / 1000
        else:
            # An upstream's reply reaches us with its first chunk.
            reading, writing = self._began_seconds - lead, context.seconds - self._began_seconds
        return {
            "total_duration": nanoseconds(context.seconds),
            "load_duration": nanoseconds(lead),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": nanoseconds(reading),
            "eval_count": usage.completion_tokens,
            "eval_duration": nanoseconds(writing),
            "dropped": usage.dropped,
        }


def _object(text: str) -> dict[str, Any] | None:
    with suppress(ValueError):
        if isinstance(value := read_json(text.encode()), dict):
            return value
    return None


def _logprob(score: TokenScore) -> Logprob:
    top = [Alternative(**_token(each)) for each in score.top]
    return Logprob(**_token(score), top_logprobs=top or None)


def _token(score: TokenScore | Candidate) -> dict[str, Any]:
    text = score.piece.decode(errors="replace")
    return {"token": text, "logprob": score.logprob, "bytes": list(score.piece)}
