"""Words a job's deltas as Text Generation Inference does."""

import codecs
from collections.abc import AsyncIterator
from statistics import fmean

from pydantic import BaseModel

from backends.base import Candidate, Delta, TokenScore
from gateway.errors import APIError
from gateway.http.streaming import Framing
from gateway.inference.attempt import Call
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


class TGIFraming(Framing):
    ending = ""

    def event(self, data: BaseModel) -> str:
        return ":\n\n" if isinstance(data, _Pause) else super().event(data)

    def failure(self, error: APIError) -> list[BaseModel]:
        return [error.for_tgi()[1]]


class Sample:
    """One choice, as its deltas come. `opening` is what its text starts with."""

    def __init__(self, asked: TGIParameters, seed: int | None, opening: str) -> None:
        self._asked, self._seed, self._opening = asked, seed, opening
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._texts: list[str] = []
        self._prefill: list[PrefillToken] = []
        self._was_cut = False
        self.events: list[GeneratedToken] = []

    def take(self, delta: Delta) -> None:
        self._texts.append(delta.text)
        self._prefill += map(_alone, delta.prompt_scores)
        self._was_cut = delta.finish_reason == "length"
        for score in delta.scores:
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
            finish_reason=self._finish_reason(),
            generated_tokens=len(self.events),
            seed=self._seed,
            prefill=self._prefill,
            tokens=[event.token for event in self.events],
            top_tokens=[event.top_tokens or [] for event in self.events] if has_top else None,
        )

    def _finish_reason(self) -> FinishReason:
        written = "".join(self._texts)
        if any(stop in written for stop in filter(None, self._asked.stop)):
            return "stop_sequence"
        return "length" if self._was_cut else "eos_token"


def _alone(score: TokenScore | Candidate) -> Token:
    text = score.piece.decode(errors="replace")
    return Token(id=score.token, text=text, logprob=score.logprob, special=False)


async def whole(call: Call, samples: list[Sample], with_details: bool) -> Generated:
    while event := await call.next():
        for delta in event.deltas:
            samples[delta.index].take(delta)
        if event.done:
            break
    await call.settle()
    if len(samples) > 1:
        samples.sort(key=lambda each: -fmean(event.token.logprob or 0 for event in each.events))
    best, *rest = samples
    if not with_details:
        return Generated(generated_text=best.text)
    others = [OtherSequence(**dict(each.details), generated_text=each.text) for each in rest]
    details = BestDetails(**dict(best.details), best_of_sequences=others or None)
    return Generated(generated_text=best.text, details=details)


async def tokens(call: Call, sample: Sample, with_details: bool) -> AsyncIterator[list[BaseModel]]:
    while True:
        event, sent = await call.next(call.settings.heartbeat_seconds), len(sample.events)
        for delta in event.deltas if event else []:
            sample.take(delta)
        if event and event.done:
            break
        yield [*sample.events[sent:]] or [_Pause()]
    await call.settle()
    last = sample.events[-1]
    last.generated_text = sample.text
    if with_details:
        last.details = StreamDetails(**dict(sample.details), input_length=event.usage.prompt_tokens)
    yield [*sample.events[sent:]]
