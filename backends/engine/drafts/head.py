"""Drafts from a model's own multi-token prediction head.

Such a head is a layer or two. From the model's last hidden state and the token that was then
chosen, it guesses the token after that one, and can go on from its own guess.
"""

from typing import NamedTuple, Protocol

from backends.engine.drafts.acceptance import Acceptance
from backends.engine.sequence import Sequence


class Wanted(NamedTuple):
    slot: int
    # The tokens that the slot lacks, and where they start.
    start: int
    pending: list[int]
    most: int


class Head(Protocol):
    """A runtime may have one, as its `head`."""

    def can_draft(self, wanted: Wanted) -> bool:
        """Only if it has the model's hidden state from before the last pending token."""

    def draft(self, wanted: list[Wanted]) -> list[list[int]]:
        """Up to `most` tokens for each. It leaves the model's cache alone, and never raises."""


class DraftHead(Acceptance):
    was_caught_up = True

    def __init__(self, head: Head) -> None:
        super().__init__()
        self._head = head

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        return super().chances(sequence, most) if self._head.can_draft(_wanted(sequence, 1)) else []

    def draft(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        drafts = self._head.draft([_wanted(*each) for each in counts.items()])
        return dict(zip(counts, drafts, strict=True))


def _wanted(sequence: Sequence, most: int) -> Wanted:
    pending = sequence.tokens[sequence.computed :].tolist()
    return Wanted(sequence.slot, sequence.position, pending, most)
