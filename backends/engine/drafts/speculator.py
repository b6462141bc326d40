"""Chooses each step's drafts: from which source, and how many."""

import time
from array import array
from dataclasses import dataclass, field

from backends.engine.batch import Batch
from backends.engine.choice import Choice
from backends.engine.drafts.following import Follower, Lookup, Prediction
from backends.engine.drafts.head import DraftHead
from backends.engine.drafts.model import DraftModel
from backends.engine.drafts.pricing import Pricing
from backends.engine.outcome import Reader
from backends.engine.sequence import Sequence

# With more tokens than these in a step, even searching costs more than it can gain.
_MOST_LOAD_FOR_LOOKUP = 12
_MOST_LOAD = 64
_LEAST_CHANCE = 0.1
# Each wrong draft in a row would add to the tokens that are computed again.
_MOST_REDONE = 8


@dataclass
class Drafts:
    load: int
    tokens: dict[Sequence, list[int]] = field(default_factory=dict)
    from_model: set[Sequence] = field(default_factory=set)
    began: float = field(default_factory=time.perf_counter)


class Speculator:
    def __init__(self, *, redoes: bool = False) -> None:
        """`redoes` if a wrong draft means that its whole pass is computed again: see `Undo`."""
        self._redoes = redoes
        # It drafts nothing until these three are set.
        self.most = 0
        self.looks_up = False
        self.model: DraftModel | DraftHead | None = None
        self.drafted = self.kept = 0
        self._pricing = Pricing(redoes=redoes)
        self._lookups: dict[Sequence, Lookup] = {}
        self._predictions: dict[Sequence, Prediction] = {}

    def propose(self, batch: Batch, choices: dict[Sequence, Reader]) -> Drafts:
        drafts = Drafts(sum(len(chunk.tokens) for chunk in batch.chunks.values()))
        if not self.most or drafts.load > _MOST_LOAD:
            return drafts
        guesses = {}
        spare = min(batch.tokens_left, batch.rows_left) // len(batch.chunks)
        for sequence, chunk in batch.chunks.items():
            if not isinstance(choice := choices[sequence], Choice):
                continue
            if self._redoes and (len(chunk.tokens) > _MOST_REDONE or not sequence.is_writing):
                continue
            in_view = batch.context - chunk.start - len(chunk.tokens)
            most = min(self.most, spare, in_view, choice.room - 1)
            if most > 0 and chunk.rows and len(chunk.tokens) == sequence.pending:
                guesses[sequence] = self._guess(choice, most, drafts.load)
        chances = [c for _, each in guesses.values() for c in each if c >= _LEAST_CHANCE]
        uses_model = any(tokens is None for tokens, _ in guesses.values())
        if chances and (least := self._pricing.choose(drafts.load, chances, uses_model=uses_model)):
            self._fill(drafts, guesses, least)
        return drafts

    def learn(self, drafts: Drafts, kept: dict[Sequence, int]) -> None:
        count, uses_model = sum(map(len, drafts.tokens.values())), bool(drafts.from_model)
        self.drafted += count
        self.kept += sum(kept.values())
        if self.model and uses_model:
            for sequence in drafts.from_model & kept.keys():
                self.model.learn(sequence, len(drafts.tokens[sequence]), kept[sequence])
            if not (count and self.model.was_caught_up):
                return
        if self.most and drafts.load <= _MOST_LOAD:
            seconds = time.perf_counter() - drafts.began
            self._pricing.learn(drafts.load, count, seconds, uses_model=uses_model)

    def forget(self, choice: Choice) -> None:
        """Adds what became of its prediction to its usage."""
        if choice.request.prediction and choice.progress.has_started:
            accepted, rejected = self._prediction(choice).counts
            choice.progress.accepted_tokens += accepted
            choice.progress.rejected_tokens += rejected
        self._lookups.pop(choice.sequence, None)
        self._predictions.pop(choice.sequence, None)
        if self.model:
            self.model.forget(choice.sequence)

    def _guess(self, choice: Choice, most: int, load: int) -> tuple[list[int] | None, list[float]]:
        """The most promising source's tokens and chances. The model's tokens come later."""
        followers: list[Follower] = [self._prediction(choice)] if choice.request.prediction else []
        if self.looks_up and load <= _MOST_LOAD_FOR_LOOKUP:
            followers.append(self._lookup(choice.sequence))
        guesses: list[tuple[list[int] | None, list[float]]] = [f.guess(most) for f in followers]
        if self.model and (chances := self.model.chances(choice.sequence, most)):
            guesses.append((None, chances))
        return max(guesses, key=lambda guess: sum(guess[1]), default=([], []))

    def _fill(
        self,
        drafts: Drafts,
        guesses: dict[Sequence, tuple[list[int] | None, list[float]]],
        least: float,
    ) -> None:
        asked = {}
        for sequence, (tokens, chances) in guesses.items():
            if count := sum(chance >= least for chance in chances):
                if tokens is None:
                    asked[sequence] = count
                else:
                    drafts.tokens[sequence] = tokens[:count]
        if self.model and asked:
            drafts.from_model = set(asked)
            drafts.tokens |= {s: tokens for s, tokens in self.model.draft(asked).items() if tokens}

    def _lookup(self, sequence: Sequence) -> Lookup:
        if sequence not in self._lookups:
            self._lookups[sequence] = Lookup(sequence.tokens, len(sequence.tokens))
        self._lookups[sequence].see(sequence.tokens)
        return self._lookups[sequence]

    def _prediction(self, choice: Choice) -> Prediction:
        sequence = choice.sequence
        if sequence not in self._predictions:
            text = array("i", choice.request.prediction)
            self._predictions[sequence] = Prediction(text, len(sequence.prompt))
        self._predictions[sequence].see(sequence.tokens)
        return self._predictions[sequence]
