"""One continuation of one prompt: what to do with each row of logits that it gets."""

from array import array
from dataclasses import dataclass, field
from functools import cached_property

from backends.base import Candidate, Delta, FinishReason, Generate, TokenScore
from backends.engine.draws import Draw, Drawn
from backends.engine.progress import Progress
from backends.engine.runtime import Tokenizer
from backends.engine.sampler import Sampler
from backends.engine.seeds import SeedMemory
from backends.engine.sequence import Sequence
from backends.engine.stops import TextStream


@dataclass(frozen=True)
class Shared:
    """What every choice on a model uses."""

    tokenizer: Tokenizer
    context: int
    seeds: SeedMemory = field(default_factory=SeedMemory)


class Choice:
    def __init__(
        self,
        index: int,
        prompt: "array[int]",
        request: Generate,
        progress: Progress,
        shared: Shared,
    ) -> None:
        tokenizer, context = shared.tokenizer, shared.context
        self._record = shared.seeds.draws(request, prompt, index % request.n)
        self.index = index
        self.request = request
        self.progress = progress
        self.finished = False
        self.sequence = Sequence(
            tokens=prompt,
            prompt_length=len(prompt),
            next_row=0 if request.score_prompt else len(prompt) - 1,
            # A recurrent model forks only at its tip. And a greedy request should round the
            # same way the first time as it will the next, when its prompt is cached.
            pauses=request.n > 1 or request.sampling.temperature == 0,
        )
        self._tokenizer = tokenizer
        self._text = TextStream(
            request.stop, strip_space=request.starts_text and tokenizer.adds_space
        )
        room = context if request.max_tokens is None else request.max_tokens
        self._max_length = min(context, len(prompt) + room)
        self._prompt_scores = [TokenScore(tokenizer.piece(prompt[0]), None, [])]
        self._has_started = False

    def start(self) -> None:
        """Called whenever the sequence is scheduled; only the first time counts."""
        if not self._has_started:
            self._has_started = True
            self.progress.start()
            # A prompt is billed once, however many samples it has.
            if self.index % self.request.n == 0:
                self.progress.cached_tokens += self.sequence.reused

    def draws(self, rows: int) -> list[Draw]:
        """What is wanted from the next `rows` rows. Each predicts the token after its own."""
        tokens, logprobs = self.sequence.tokens, self.request.logprobs
        first = self.sequence.next_row + 1
        draws = [Draw(token=token, logprobs=logprobs) for token in tokens[first : first + rows]]
        if len(draws) < rows:
            written, record = len(tokens) - self.sequence.prompt_length, self._record
            if record and written < len(record):
                draws.append(Draw(token=record[written], logprobs=logprobs))
            else:
                draws.append(Draw(self._sampler, logprobs=logprobs))
        return draws

    def advance(self, drawn: Drawn) -> None:
        sequence = self.sequence
        sequence.next_row += 1
        if sequence.next_row < sequence.prompt_length:
            self._prompt_scores.append(self._score(drawn))
            return
        if sequence.next_row == sequence.prompt_length and self.request.score_prompt:
            self.progress.deltas.append(Delta(self.index, prompt_scores=self._prompt_scores))
        if len(sequence.tokens) >= self._max_length:
            self.finish("length")
        else:
            self._accept(drawn)

    def finish(self, reason: FinishReason) -> None:
        text, scores = self._text.flush()
        self.progress.deltas.append(Delta(self.index, text, scores, finish_reason=reason))
        self.finished = True

    @cached_property
    def _sampler(self) -> Sampler:
        # Made late, because penalties take memory that a queued choice should not hold.
        return Sampler(self.request.sampling, self.sequence.tokens, self.index % self.request.n)

    def _add_to_record(self, token: int) -> None:
        written = len(self.sequence.tokens) - self.sequence.prompt_length
        if self._record is not None and written == len(self._record):
            self._record.append(token)
        elif self._record is not None and self._record[written] != token:
            # An identical request in the same step drew otherwise, and keeps the record.
            self._record = None

    def _accept(self, drawn: Drawn) -> None:
        request, tokenizer, token = self.request, self._tokenizer, drawn.token
        self._sampler.remember(token)
        self._add_to_record(token)
        self.sequence.append(token)
        self.progress.count_token()
        ends = token in request.stop_tokens or (
            token in tokenizer.end_tokens and not request.ignore_eos
        )
        shown = not ends and token not in tokenizer.hidden_tokens
        score = None if request.logprobs is None else self._score(drawn, shown)
        text, scores = self._text.push(tokenizer.piece(token) if shown else b"", score)
        if text or scores:
            self.progress.deltas.append(Delta(self.index, text, scores))
        if ends or self._text.stopped:
            self.finish("stop")
        elif len(self.sequence.tokens) >= self._max_length:
            self.finish("length")

    def _score(self, drawn: Drawn, shown: bool = True) -> TokenScore:
        piece = self._tokenizer.piece
        top = [Candidate(piece(token), logprob) for token, logprob in drawn.top]
        return TokenScore(piece(drawn.token), drawn.logprob, top, shown)
