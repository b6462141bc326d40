"""From events to the choices of a text completion, whole or in chunks."""

import codecs
from typing import cast

from pydantic import BaseModel

from backends.base import TokenScore
from gateway.apis.openai.replies import token_text
from gateway.chat.events import Choice, ChoiceEvent, Finish
from gateway.constraints import budget
from schemas.openai.completions import Completion, CompletionChoice, CompletionLogprobs
from schemas.openai.generation import FinishReason


class CompletionEncoder:
    id_prefix = "cmpl"
    whole_type: type[BaseModel] = Completion
    chunk_type: type[BaseModel] = Completion

    def __init__(self, choices: int, wants_logprobs: bool) -> None:
        self._choices = choices
        self._offsets = [_Offsets() for _ in range(choices)] if wants_logprobs else []

    def whole(self, index: int, choice: Choice) -> CompletionChoice:
        return self._word(index, choice, choice.finish)

    def opening(self, index: int) -> CompletionChoice | None:
        """Choices may start in any order, and clients expect to meet them by index."""
        return self.empty(index) if self._choices > 1 else None

    def piece(self, event: ChoiceEvent) -> CompletionChoice:
        (alone := Choice()).add(event)
        return self._word(event.choice, alone, event if isinstance(event, Finish) else None)

    def empty(self, index: int) -> CompletionChoice:
        return self._word(index, Choice(), None)

    def _word(self, index: int, choice: Choice, finish: Finish | None) -> CompletionChoice:
        return CompletionChoice(
            index=index,
            text=choice.echo.text + "".join(choice.texts),
            logprobs=self._offsets[index].logprobs(choice) if self._offsets else None,
            finish_reason=cast(FinishReason, finish.reason) if finish else None,
        )


class _Offsets:
    """Keeps count of where in one choice's text its tokens fall."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._position = 0

    def logprobs(self, choice: Choice) -> CompletionLogprobs:
        offsets, echoed = list(map(self._advance, choice.echo.scores)), len(choice.echo.text)
        if offsets:
            # The tokenizer may have put a BOS or a space before the text that is echoed.
            added, self._position = self._position - echoed, echoed
            offsets = [max(0, offset - max(0, added)) for offset in offsets]
        scores = choice.echo.scores + (written := choice.scores)
        return CompletionLogprobs(
            tokens=[token_text(score.piece) for score in scores],
            token_logprobs=[score.logprob for score in scores],
            top_logprobs=list(map(_alternatives, budget.each(scores))),
            text_offset=offsets + list(map(self._advance, written)),
        )

    def _advance(self, score: TokenScore) -> int:
        start = self._position
        self._position += len(self._decoder.decode(score.piece)) if score.shown else 0
        return start


def _alternatives(score: TokenScore) -> dict[str, float] | None:
    """The likeliest tokens and, as OpenAI gives it, the token itself."""
    if score.logprob is None:
        return None
    alternatives: dict[str, float] = {}
    for piece, logprob in [
        *((c.piece, c.logprob) for c in score.top),
        (score.piece, score.logprob),
    ]:
        alternatives.setdefault(token_text(piece), logprob)
    return alternatives
