"""How often a model's drafts have come true in each reply."""

from backends.engine.sequence import Sequence

_USUAL_CHANCE = 0.7
# Drafting stops after a token that the drafter itself gives less than this logprob.
DOUBTFUL = -1.0


class Acceptance:
    def __init__(self) -> None:
        self._chances: dict[Sequence, float] = {}

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        chance = self._chances.get(sequence, _USUAL_CHANCE)
        # It drifts back, so that a model that did badly gets another try.
        self._chances[sequence] = chance + 0.01 * max(0, _USUAL_CHANCE - chance)
        return [chance**count for count in range(1, most + 1)]

    def learn(self, sequence: Sequence, drafted: int, kept: int) -> None:
        for outcome in [1] * kept + [0] * (kept < drafted):
            self._chances[sequence] += 0.08 * (outcome - self._chances[sequence])

    def forget(self, sequence: Sequence) -> None:
        self._chances.pop(sequence, None)
