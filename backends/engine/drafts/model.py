"""Drafts from a smaller model, which runs under a scheduler and a prefix cache of its own."""

from array import array
from collections.abc import Collection
from dataclasses import dataclass

from backends.base import Sampling
from backends.engine.checkpoints import PASSING
from backends.engine.drafts.acceptance import DOUBTFUL, Acceptance
from backends.engine.draws import Draw
from backends.engine.runtime import CacheFullError, Runtime, Tokenizer
from backends.engine.sampler import Sampler
from backends.engine.scheduler import Scheduler
from backends.engine.sequence import Sequence
from backends.errors import BackendError, LoadError

_GREEDY = Draw(Sampler(Sampling(temperature=0), []), logprobs=0)


@dataclass
class _Shadow:
    sequence: Sequence
    # How many of its tokens are the real sequence's. The rest are drafts.
    known: int = 0


class DraftModel(Acceptance):
    def __init__(
        self, runtime: Runtime, context: int, vocabulary: int, controls: Collection[int] = ()
    ) -> None:
        """`vocabulary` counts the tokens that both models have."""
        super().__init__()
        self._runtime = runtime
        self._context = context
        self._vocabulary = vocabulary
        self._scheduler = Scheduler(runtime, context, controls)
        self._shadows: dict[Sequence, _Shadow] = {}
        # False after a step that read a prompt, whose time says nothing of drafting.
        self.was_caught_up = True

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        return super().chances(sequence, min(most, self._context - len(sequence.tokens)))

    def draft(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """A pass for each token, so a long prompt is read over several steps, as it is anywhere."""
        wanted = {self._catch_up(sequence): count for sequence, count in counts.items()}
        self.was_caught_up = all(shadow.pending <= 32 for shadow in wanted)
        for _ in range(max(counts.values())):
            if not self._step(wanted):
                break
        shadows = {sequence: self._shadows[sequence] for sequence in counts}
        return {each: s.sequence.tokens[s.known :].tolist() for each, s in shadows.items()}

    def forget(self, sequence: Sequence) -> None:
        super().forget(sequence)
        if shadow := self._shadows.pop(sequence, None):
            self._scheduler.remove(shadow.sequence)

    def _catch_up(self, real: Sequence) -> Sequence:
        if real not in self._shadows:
            tokens = array("i")
            new = Sequence(tokens[:], tokens, 0, scope=real.scope, reusable=len(real.prompt) - 1)
            self._shadows[real] = _Shadow(new)
            self._scheduler.add(new)
        shadow = self._shadows[real]
        own, same = shadow.sequence, shadow.known
        # The last token is always computed afresh, for its logits.
        while (
            same < min(len(own.tokens), len(real.tokens) - 1)
            and own.tokens[same] == real.tokens[same]
        ):
            same += 1
        same = min(same, len(real.tokens) - 1)
        if own.computed > same and self._runtime.rewinds:
            # A window may have lost its oldest few tokens by now, which matters little to a guess.
            self._runtime.truncate(own.slot, same)
            own.computed = same
        elif own.computed > same:
            own.computed = self._scheduler.cache.rewind(own.slot, same)
        own.tokens[same:] = array("i", (t % self._vocabulary for t in real.tokens[same:]))
        shadow.known, own.next_row = len(own.tokens), len(own.tokens) - 1
        if not self._runtime.rewinds:
            own.marks.setdefault(shadow.known, PASSING)
        return own

    def _step(self, wanted: dict[Sequence, int]) -> bool:
        chunks = self._scheduler.schedule(
            {shadow for shadow, left in wanted.items() if left}
        ).chunks
        if not chunks:
            return False
        try:
            logits = self._runtime.forward(list(chunks.values()))
            rows = sum(chunk.rows for chunk in chunks.values())
            results = iter(self._runtime.draw(logits, [_GREEDY] * rows) if rows else [])
        except CacheFullError:
            return self._scheduler.make_room()
        except BackendError:
            # The reply does not depend on drafts, and goes on without.
            return False
        for shadow, chunk in chunks.items():
            shadow.computed += len(chunk.tokens)
            self._scheduler.cache.note_progress(shadow)
            if chunk.rows and (drawn := next(results)) and drawn.token < self._vocabulary:
                shadow.tokens.append(drawn.token)
                shadow.next_row += 1
                wanted[shadow] = wanted[shadow] - 1 if (drawn.logprob or 0) > DOUBTFUL else 0
        return True


def shared_vocabulary(main: Tokenizer, draft: Tokenizer) -> int:
    """Models of one family may pad their vocabularies to different sizes."""
    shorter, longer = sorted((main, draft), key=lambda each: each.vocabulary.size)
    size = shorter.vocabulary.size
    for token in range(longer.vocabulary.size):
        spelling = longer.piece(token)
        is_padding = not spelling or spelling.startswith(b"[PAD")
        if spelling != shorter.piece(token) if token < size else not is_padding:
            sizes = f"{main.vocabulary.size} and {draft.vocabulary.size} tokens"
            raise LoadError(
                f"its `draft_model` has another vocabulary ({sizes}, which differ at token {token})"
            )
    return size
