"""Hands the rows of one forward pass to their choices, and checks its drafts.

A draft is never taken on trust. Each row is sampled as usual, and the next is looked at only if
the sample is the drafted token, so the reply's distribution is what it would have been.
"""

from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from backends.engine.choice import Choice
from backends.engine.draws import Draw, Drawn
from backends.engine.runtime import Chunk, Runtime
from backends.engine.scoring import Branch
from backends.engine.sequence import Sequence
from backends.errors import BackendError

Reader = Choice | Branch


@dataclass
class Outcome:
    runtime: Runtime
    logits: Any
    # A failure here belongs to one request, and the others go on.
    failures: dict[Reader, BackendError] = field(default_factory=dict)
    kept: dict[Sequence, int] = field(default_factory=dict)

    def deliver(self, chunks: dict[Reader, Chunk], drafts: dict[Sequence, list[int]]) -> None:
        """The chunks are without their drafts, whose rows follow their own."""
        rows, first_draft_row, at = {}, {}, 0
        for choice, chunk in chunks.items():
            choice.count_computed(len(chunk.tokens))
            rows[choice] = range(at, at + chunk.rows)
            at += chunk.rows
            if draft := drafts.get(choice.sequence):
                first_draft_row[choice], self.kept[choice.sequence] = at, 0
                at += len(draft)
        while rows:
            self._draw(rows, is_all=not drafts)
            rows = {
                choice: range(
                    first_draft_row[choice] + offset, first_draft_row[choice] + offset + 1
                )
                for choice in rows
                if choice in first_draft_row and choice not in self.failures
                if (offset := self._keep(choice, drafts[choice.sequence])) is not None
            }

    def _keep(self, choice: Reader, draft: list[int]) -> int | None:
        """Keep the drafts that came true, up to the one whose row is needed next, if any is."""
        sequence = choice.sequence
        for offset in range(self.kept[sequence], len(draft)):
            if choice.finished or not sequence.pending:
                break
            if sequence.tokens[sequence.computed] != draft[offset]:
                break
            self.kept[sequence] += 1
            choice.count_computed(1)
            if sequence.computed > sequence.next_row:
                return offset
        return None

    def _draw(self, rows: dict[Reader, range], *, is_all: bool) -> None:
        draws: list[Draw] = []
        for choice, own in rows.items():
            try:
                draws += choice.draws(len(own))
            except BackendError as error:
                self.failures[choice] = error
                draws += [Draw(token=0)] * len(own)
        if not draws:
            return
        logits = self.logits if is_all else self.logits[[at for own in rows.values() for at in own]]
        results = iter(self.runtime.draw(logits, draws))
        for choice, own in rows.items():
            drawn = list(islice(results, len(own)))
            if choice not in self.failures:
                self._advance(choice, drawn)

    def _advance(self, choice: Reader, rows: list[Drawn | None]) -> None:
        try:
            for drawn in rows:
                if drawn is None:
                    raise BackendError("the model gave logits that are not numbers")
                choice.advance(drawn)
        except BackendError as error:
            self.failures[choice] = error
