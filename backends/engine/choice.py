"""One continuation of one prompt: what to do with each row of logits that it gets.

A token is first appended to the sequence and then emitted as text. The two happen together,
except for forced tokens while logprobs are wanted: those wait for their rows. A grammar forces
tokens, and so does the closing of a thought.
"""

from array import array
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from backends.base import Candidate, Delta, FinishReason, Generate, ThoughtCut, TokenScore
from backends.engine.draws import Draw, Drawn
from backends.engine.progress import Progress
from backends.engine.runtime import Tokenizer
from backends.engine.sampler import Sampler
from backends.engine.sequence import Sequence, scope_of
from backends.engine.spans import without_images
from backends.engine.stops import TextStream
from backends.engine.thought import Thought

if TYPE_CHECKING:
    from backends.engine.grammar import Guide


@dataclass(frozen=True)
class Shared:
    """What the choices of one job have in common."""

    request: Generate
    progress: Progress
    tokenizer: Tokenizer
    context: int


class Choice:
    def __init__(
        self, index: int, prompt: "array[int]", record: "array[int] | None", shared: Shared
    ) -> None:
        """`record` is what this choice's seed has given before: see `backends.engine.seeds`."""
        request, progress = shared.request, shared.progress
        self.index = index
        self.request = request
        self.progress = progress
        self.finished = False
        first_row = 0 if request.score_prompt else len(prompt) - 1
        adapter = request.adapter.key if request.adapter else ""
        scope = scope_of(request.scope, adapter)
        self.sequence = Sequence(
            prompt, prompt, first_row, request.owner, scope, adapter, request.anchor or 0
        )
        self.sequence.background = request.background
        self._tokenizer = tokenizer = shared.tokenizer
        self._record = record
        self._text = TextStream(
            request.stop,
            strip_space=request.starts_text and tokenizer.adds_space,
            keep_stop=request.keep_stop,
        )
        room = shared.context if request.max_tokens is None else request.max_tokens
        self._max_length = len(prompt) + room
        if request.anchor is None:
            self._max_length = min(self._max_length, shared.context)
        scored = prompt[:1] if request.score_prompt else []
        self._prompt_scores = [TokenScore(tokenizer.piece(t), None, [], token=t) for t in scored]
        self._has_started = False
        # A prompt is billed once, however many samples it has, and only as far as it is read.
        self._unbilled = len(prompt) if index % request.n == 0 else 0
        # Positions in the sequence: how far the text has got, and how far it has been reported.
        self._emitted = self._reported = len(prompt)
        self._guide: Guide | None = None
        self._is_cut = False
        self._thought: Thought | None = None
        self._thought_cut: ThoughtCut | None = None
        if request.thinking:
            self._thought = Thought(request.thinking, tokenizer, self._prompt_text, self.room)
        if request.compiled is not None:
            self._guide = request.compiled.guide()
            self._append_forced(request.compiled.opening)
        self._close_thought_if_due()
        # A recurrent model forks only at its tip. And a greedy request should round the
        # same way the first time as it will the next, when its prompt is cached.
        if request.n > 1 or request.sampling.temperature == 0:
            self.sequence.pause_at = self.sequence.next_row

    def start(self) -> None:
        """Called whenever the sequence is scheduled; only the first time counts."""
        if not self._has_started:
            self._has_started = True
            self.progress.start()
            cached = min(self.sequence.reused, self._unbilled)
            self.progress.count_cached(cached, self.sequence.tier)
            self.count_computed(0)

    def count_computed(self, tokens: int) -> None:
        self.sequence.reach(self.sequence.computed + tokens)
        unread = max(0, len(self.sequence.prompt) - self.sequence.computed)
        if unread < self._unbilled:
            self.progress.prompt_tokens += self._unbilled - unread
            self._unbilled = unread

    def draws(self, rows: int) -> list[Draw]:
        """What is wanted from the next `rows` rows. Each predicts the token after its own."""
        tokens, logprobs = self.sequence.tokens, self.request.logprobs
        first = self.sequence.next_row + 1
        draws = [Draw(token=token, logprobs=logprobs) for token in tokens[first : first + rows]]
        if len(draws) == rows:
            return draws
        written = len(tokens) - len(self.sequence.prompt)
        if self._is_complete:
            return [*draws, Draw(token=0)]
        if self._record and written < len(self._record):
            return [*draws, Draw(token=self._record[written], logprobs=logprobs)]
        mask = self._guide.mask() if self._guide else None
        return [*draws, Draw(self._sampler, logprobs=logprobs, mask=mask)]

    def advance(self, drawn: Drawn) -> None:
        if self.finished:
            return
        sequence = self.sequence
        position = sequence.next_row = sequence.next_row + 1
        if position < len(sequence.prompt):
            self._prompt_scores.append(self._score(drawn))
            return
        if position == len(sequence.prompt) and self.request.score_prompt:
            self.progress.deltas.append(Delta(self.index, prompt_scores=self._prompt_scores))
        if position == len(sequence.tokens) and not self._is_complete:
            self._append_sampled(drawn.token)
        if self.request.logprobs is None:
            while self._emitted < len(sequence.tokens) and not self.finished:
                self._emit(Drawn(sequence.tokens[self._emitted]))
        elif position < len(sequence.tokens):
            self._emit(drawn)
        if not self.finished and self._is_complete and self._emitted == len(sequence.tokens):
            self._finish("stop" if self._grammar_is_done else "length")

    @property
    def guide(self) -> "Guide | None":
        return self._guide

    @property
    def room(self) -> int:
        """How many more tokens it may write."""
        return 0 if self._is_complete else self._max_length - len(self.sequence.tokens)

    @property
    def _grammar_is_done(self) -> bool:
        return self._guide is not None and self._guide.is_finished and not self._is_cut

    @property
    def _is_complete(self) -> bool:
        return len(self.sequence.tokens) >= self._max_length or self._grammar_is_done

    @property
    def _prompt_text(self) -> "array[int] | list[int]":
        prompt = self.sequence.prompt
        return without_images(prompt) if self.request.images else prompt

    @cached_property
    def _sampler(self) -> Sampler:
        # Made late, because penalties take memory that a queued choice should not hold.
        sampler = Sampler(self.request.sampling, self._prompt_text, self.index % self.request.n)
        for token in self.sequence.tokens[len(self.sequence.prompt) :]:
            sampler.remember(token)
        return sampler

    def _append_sampled(self, token: int) -> None:
        sampler, start = self._sampler, len(self.sequence.tokens)
        self._append(token)
        if not self._ends(token):
            if self._guide:
                self._append_forced(self._guide.advance(token))
            self._close_thought_if_due()
        for each in self.sequence.tokens[start:]:
            sampler.remember(each)

    def _close_thought_if_due(self) -> None:
        thought, guide = self._thought, self._guide
        if not thought or self._is_complete or not (cause := thought.cut()):
            return
        # What follows the closer is only the usual way on, and a grammar may want another.
        tokens = guide.allowed_start(thought.closing) if guide else thought.closing
        if len(tokens) < self.room and thought.is_closed_by(tokens):
            self._thought_cut = cause
            self._append_forced([*tokens, *(guide.advance(*tokens) if guide else ())])

    def _append_forced(self, tokens: list[int]) -> None:
        """They go into the next pass together, and need no sampling."""
        room = self._max_length - len(self.sequence.tokens)
        self._is_cut = len(tokens) > room
        for token in tokens[:room]:
            self._append(token)
        if self.request.logprobs is None:
            self.sequence.next_row = len(self.sequence.tokens) - 1

    def _append(self, token: int) -> None:
        written = len(self.sequence.tokens) - len(self.sequence.prompt)
        self.sequence.append(token)
        if self._thought:
            self._thought.see(token)
        if self._record is not None and written == len(self._record):
            self._record.append(token)
        elif self._record is not None and self._record[written] != token:
            # An identical request in the same step drew otherwise, and keeps the record.
            self._record = None

    def _ends(self, token: int) -> bool:
        # A grammar allows an end token only where the reply is whole, and nothing after it.
        heeds_end = self._guide is not None or not self.request.ignore_eos
        return token in self.request.stop_tokens or (
            heeds_end and token in self._tokenizer.end_tokens
        )

    def _emit(self, drawn: Drawn) -> None:
        token, tokenizer = drawn.token, self._tokenizer
        self._emitted += 1
        self.progress.count_token()
        ends = self._ends(token)
        piece = b"" if ends else tokenizer.piece(token)
        control = piece.decode() if token in tokenizer.hidden_tokens else ""
        hidden = "" if control in self.request.markers else control
        shown = not (ends or hidden)
        score = None if self.request.logprobs is None else self._score(drawn, shown)
        text, scores = self._text.push(piece if shown else b"", score, hidden=hidden)
        if text or scores:
            self._report(text, scores)
        if ends or self._text.stopped:
            self._finish("stop")

    def _finish(self, reason: FinishReason) -> None:
        self._report(*self._text.flush(), reason)
        self.finished = True

    def _report(
        self, text: str, scores: list[TokenScore], reason: FinishReason | None = None
    ) -> None:
        count, self._reported = self._emitted - self._reported, self._emitted
        delta = Delta(self.index, text, scores, finish_reason=reason, tokens=count)
        if reason:
            delta.stop, delta.thought_cut = self._text.matched, self._thought_cut
        self.progress.deltas.append(delta)

    def _score(self, drawn: Drawn, shown: bool = True) -> TokenScore:
        piece = self._tokenizer.piece
        top = [Candidate(piece(token), logprob, token) for token, logprob in drawn.top]
        return TokenScore(piece(drawn.token), drawn.logprob, top, shown, drawn.token)
