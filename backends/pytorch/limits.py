"""How large the parts of a cache are. It imports no torch, so the planner can use it too."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from backends.spec import KVCache, ModelSpec

# A window is kept this much longer, so that the longest draft can be taken back.
WINDOW_SLACK = 64
# Beside a few whole windows, their pool grows by this part of the other layers' tokens.
WINDOW_SHARE = 1 / 4
_WHOLE_WINDOWS = 4
_PARKING_SLOTS, _FEWEST_PARKING_SLOTS = 256, 4
_PARKED_STATE_BYTES = 2**28


@dataclass(frozen=True)
class Limits:
    context: int
    cache_tokens: int
    max_running: int
    batch_tokens: int
    kv_cache: "KVCache" = "auto"
    # The pool of the sliding-window layers. With None they keep every token, as the others do.
    window_tokens: int | None = None
    checkpoint_bytes: int = 0


def batch_tokens(spec: "ModelSpec", on_cuda: bool) -> int:
    return spec.batch_tokens or (2048 if on_cuda else 512)


def slot_count(max_running: int, state_bytes: float) -> int:
    """A slot costs only its list of cells and its state, so finished sequences can stay parked."""
    affordable = int(_PARKED_STATE_BYTES // max(1, state_bytes))
    return max_running + max(_FEWEST_PARKING_SLOTS, min(_PARKING_SLOTS, affordable))


def window_bounds(window: int, max_running: int, batch: int) -> tuple[int, int]:
    """The tokens that the windows' pool starts with, and the most that it grows by."""
    held = window + WINDOW_SLACK
    return _WHOLE_WINDOWS * held + 2 * batch, max_running * held


def window_tokens(window: int, tokens: int, max_running: int, batch: int) -> int | None:
    """Beside a pool of `tokens`. None if a pool of their own would save nothing."""
    start, growth = window_bounds(window, max_running, batch)
    size = int(min((1 - WINDOW_SHARE) * tokens, start) + min(WINDOW_SHARE * tokens, growth))
    return size if window and start <= size < tokens else None
