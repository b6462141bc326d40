"""What a model's reply is made of, in no API's terms. Each API encodes these."""

from typing import Literal

from msgspec import Struct, msgpack

from backends.base import ThoughtCut, TokenScore
from schemas.common import Dropped, Timings

FinishReason = Literal["stop", "length", "tool_calls", "content_filter"]


class ChoiceEvent(Struct):
    # Which of a request's replies this belongs to.
    choice: int


class PromptEcho(ChoiceEvent):
    """Only where a text completion asks for its prompt, or its prompt's scores. It comes first."""

    text: str
    scores: list[TokenScore]


class TextDelta(ChoiceEvent):
    text: str
    scores: list[TokenScore] = []


class ReasoningDelta(ChoiceEvent):
    text: str


class CallStart(ChoiceEvent):
    id: str
    name: str


class ArgumentsDelta(ChoiceEvent):
    """More of the JSON arguments of the call that started last."""

    text: str


class Finish(ChoiceEvent):
    reason: FinishReason
    # The stop string that ended the reply, if one did.
    stop: str | None = None
    # Why the server closed the reply's thought, if it did.
    thought_cut: ThoughtCut | None = None


class Usage(Struct, kw_only=True):
    """The last event, which comes once the ledger has the request."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    timings: Timings | None = None
    dropped: Dropped | None = None
    # An upstream reported none, so we counted.
    estimated: bool = False


Event = ChoiceEvent | Usage
_SCORES = msgpack.Decoder(list[TokenScore])


class Choice:
    """One whole reply, as the fold of its events."""

    def __init__(self) -> None:
        self.echo = PromptEcho(0, "", [])
        self.texts: list[str] = []
        # Packed, which takes an eighth of the memory.
        self._scores: list[bytes] = []
        self.thoughts: list[str] = []
        # Each call, with the pieces of its arguments.
        self.calls: list[tuple[CallStart, list[str]]] = []
        self.finish = Finish(0, "length")

    @property
    def scores(self) -> list[TokenScore]:
        return [score for packed in self._scores for score in _SCORES.decode(packed)]

    def add(self, event: ChoiceEvent) -> None:
        match event:
            case TextDelta():
                self.texts.append(event.text)
                self._scores += [msgpack.encode(event.scores)] if event.scores else []
            case ReasoningDelta():
                self.thoughts.append(event.text)
            case CallStart():
                self.calls.append((event, []))
            case ArgumentsDelta():
                self.calls[-1][1].append(event.text)
            case PromptEcho():
                self.echo = event
            case Finish():
                self.finish = event
