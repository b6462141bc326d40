"""What the engine wants from each row of logits, which a runtime may work out on its device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from backends.engine.sampler import Floats, QuickDraw, Sampler, log_probabilities, most_likely


@dataclass(slots=True)
class Draw:
    """Either a `sampler` to choose the token, or the `token` where it is already known."""

    sampler: Sampler | None = None
    token: int | None = None
    # None for no logprobs, else how many alternatives to give.
    logprobs: int | None = None
    # The tokens that the sampler may choose: one bit each, lowest first.
    mask: bytes | None = None
    # Tokens whose logprobs are wanted, whichever is drawn.
    asked: Sequence[int] = ()


@dataclass(slots=True)
class Drawn:
    token: int
    # Logprobs are the model's own, whatever the sampling settings.
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()
    asked: Sequence[float] = ()


def draw_on_host(
    logits: Floats, draws: Sequence[Draw], quick: QuickDraw | None = None
) -> list[Drawn | None]:
    """None stands for a row that is not numbers."""
    return [_draw(row, draw, quick) for row, draw in zip(logits, draws, strict=True)]


def _draw(row: Floats, draw: Draw, quick: QuickDraw | None) -> Drawn | None:
    token = draw.token if draw.sampler is None else draw.sampler.sample(row, draw.mask, quick)
    if token is None:
        return None
    if draw.logprobs is None and not draw.asked:
        return Drawn(token)
    if not math.isfinite(row.max()):
        return None
    logprobs = log_probabilities(row)
    top = most_likely(logprobs, draw.logprobs or 0)
    alternatives = zip(top.tolist(), logprobs[top].tolist(), strict=True)
    asked = logprobs[list(draw.asked)].tolist()
    return Drawn(token, float(logprobs[token]), list(alternatives), asked)
