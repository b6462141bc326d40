"""One continuation of one prompt: what to do with each row of logits that it gets."""

from array import array
from dataclasses import dataclass, field
from functools import cached_property

from backends.base import Candidate, Delta, FinishReason, Generate, TokenScore
from backends.engine.progress import Progress
from backends.engine.runtime import Floats, Tokenizer
from backends.engine.sampler import Sampler, log_probabilities, most_likely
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
        self._seeds = shared.seeds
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

    def advance(self, logits: Floats) -> None:
        sequence = self.sequence
        sequence.next_row += 1
        if sequence.next_row < sequence.prompt_length:
            self._prompt_scores.append(self._score(logits, sequence.tokens[sequence.next_row]))
            return
        if sequence.next_row == sequence.prompt_length and self.request.score_prompt:
            self.progress.deltas.append(Delta(self.index, prompt_scores=self._prompt_scores))
        if len(sequence.tokens) >= self._max_length:
            self.finish("length")
        else:
            self._accept(self._sampler.sample(logits), logits)

    def finish(self, reason: FinishReason) -> None:
        text, scores = self._text.flush()
        self.progress.deltas.append(Delta(self.index, text, scores, finish_reason=reason))
        self.finished = True

    @cached_property
    def _sampler(self) -> Sampler:
        # Made late, because penalties take memory that a queued choice should not hold.
        prompt, sample = self.sequence.tokens, self.index % self.request.n
        draws = self._seeds.draws(self.request, prompt, sample)
        return Sampler(self.request.sampling, prompt, sample, draws)

    def _accept(self, token: int, logits: Floats) -> None:
        request, tokenizer = self.request, self._tokenizer
        self.sequence.append(token)
        self.progress.count_token()
        ends = token in request.stop_tokens or (
            token in tokenizer.end_tokens and not request.ignore_eos
        )
        shown = not ends and token not in tokenizer.hidden_tokens
        score = None if request.logprobs is None else self._score(logits, token, shown)
        text, scores = self._text.push(tokenizer.piece(token) if shown else b"", score)
        if text or scores:
            self.progress.deltas.append(Delta(self.index, text, scores))
        if ends or self._text.stopped:
            self.finish("stop")
        elif len(self.sequence.tokens) >= self._max_length:
            self.finish("length")

    def _score(self, logits: Floats, token: int, shown: bool = True) -> TokenScore:
        """The model's own probabilities, whatever the sampling settings."""
        logprobs, piece = log_probabilities(logits), self._tokenizer.piece
        top = most_likely(logprobs, self.request.logprobs or 0).tolist()
        candidates = [Candidate(piece(each), float(logprobs[each])) for each in top]
        return TokenScore(piece(token), float(logprobs[token]), candidates, shown)
