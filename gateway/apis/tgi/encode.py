"""Words events as Text Generation Inference does."""

import codecs
from collections.abc import AsyncIterator
from statistics import fmean

from pydantic import BaseModel

from backends.base import Candidate, TokenScore
from gateway.apis.tgi.errors import word_error
from gateway.chat.events import ChoiceEvent, Event, Finish, PromptEcho, TextDelta, Usage
from gateway.errors import GatewayError
from gateway.http.errors import status_of
from gateway.http.replies import ServerSentEvents
from gateway.inference.generation import Generation
from schemas.tgi import (
    BestDetails,
    Details,
    FinishReason,
    Generated,
    GeneratedToken,
    OtherSequence,
    PrefillToken,
    StreamDetails,
    TGIParameters,
    Token,
)


class _Pause(BaseModel):
    """Sent as a comment, so that proxies keep a silent stream open."""


class _Framing(ServerSentEvents):
    def frame(self, message: BaseModel) -> str:
        return ":\n\n" if isinstance(message, _Pause) else super().frame(message)

    def failure(self, error: GatewayError) -> list[BaseModel]:
        return [word_error(error, status_of(error))[1]]


FRAMING = _Framing()


def heartbeat() -> list[BaseModel]:
    return [_Pause()]


class Sample:
    """One choice, as its events come. `opening` is what its text starts with."""

    def __init__(self, asked: TGIParameters, seed: int | None, opening: str) -> None:
        self._asked, self._seed, self._opening = asked, seed, opening
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._texts: list[str] = []
        self._prefill: list[PrefillToken] = []
        self._finish_reason: FinishReason = "length"
        self.events: list[GeneratedToken] = []

    def take(self, event: Event) -> None:
        if isinstance(event, PromptEcho):
            self._prefill += map(_alone, event.scores)
        elif isinstance(event, TextDelta):
            self._texts.append(event.text)
            self._add_tokens(event.scores)
        elif isinstance(event, Finish) and event.reason == "stop":
            self._finish_reason = "stop_sequence" if event.stop else "eos_token"

    def _add_tokens(self, scores: list[TokenScore]) -> None:
        for score in scores:
            text = self._decoder.decode(score.piece)
            token = Token(id=score.token, text=text, logprob=score.logprob, special=not score.shown)
            top = list(map(_alone, score.top)) or None
            self.events.append(
                GeneratedToken(index=len(self.events) + 1, token=token, top_tokens=top)
            )

    @property
    def text(self) -> str:
        return self._opening + "".join(self._texts)

    @property
    def details(self) -> Details:
        has_top = self._asked.top_n_tokens
        return Details(
            finish_reason=self._finish_reason,
            generated_tokens=len(self.events),
            seed=self._seed,
            prefill=self._prefill,
            tokens=[event.token for event in self.events],
            top_tokens=[event.top_tokens or [] for event in self.events] if has_top else None,
        )


def _alone(score: TokenScore | Candidate) -> Token:
    text = score.piece.decode(errors="replace")
    return Token(id=score.token, text=text, logprob=score.logprob, special=False)


async def encode_whole(
    generation: Generation, samples: list[Sample], asked: TGIParameters
) -> Generated:
    async for events in generation.steps:
        for event in events:
            if isinstance(event, ChoiceEvent):
                samples[event.choice].take(event)
    if len(samples) > 1:
        samples.sort(key=lambda each: -fmean(event.token.logprob or 0 for event in each.events))
    best, *rest = samples
    if not asked.wants_details:
        return Generated(generated_text=best.text)
    others = [OtherSequence(**dict(each.details), generated_text=each.text) for each in rest]
    details = BestDetails(**dict(best.details), best_of_sequences=others or None)
    return Generated(generated_text=best.text, details=details)


async def encode_stream(
    generation: Generation, sample: Sample, asked: TGIParameters
) -> AsyncIterator[list[GeneratedToken]]:
    async for events in generation.steps:
        sent = len(sample.events)
        for event in events:
            sample.take(event)
        if isinstance(usage := events[-1], Usage):
            last = sample.events[-1]
            last.generated_text = sample.text
            if asked.wants_details:
                last.details = StreamDetails(
                    **dict(sample.details), input_length=usage.prompt_tokens
                )
        yield sample.events[sent:]
