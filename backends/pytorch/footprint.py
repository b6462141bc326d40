"""The torch backend's windows and states, as the planner counts them. It imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from backends.base import Plan
from backends.planning.configs import cached_bytes
from backends.planning.layer_kinds import Kind, first, layer_kinds, state_numbers
from backends.planning.memory import Memory
from backends.planning.planner import plan
from backends.planning.shape import WORKING_CONTEXT, Buffer, Layer, Shape
from backends.pytorch.limits import WINDOW_SHARE, batch_tokens, slot_count, window_bounds
from backends.spec import ModelSpec

# Only a model with no attention could afford more, and each takes 12 bytes of the host's.
_MOST_CELLS = 2**23


def wanted_cache(context: int, max_running: int, *, on_cuda: bool) -> int:
    """Main memory has other users, and a CPU could not keep a larger pool busy."""
    if on_cuda:
        return max(context, min(context * max_running, _MOST_CELLS))
    return context + min(3 * context, WORKING_CONTEXT)


@dataclass(frozen=True)
class Footprint:
    """Called with a `max_running`, or None for the usual one, it gives the model's shape."""

    usual: Shape
    # The language model's.
    config: dict[str, Any]
    spec: ModelSpec
    # The size of the model's `dtype`.
    width: int
    on_cuda: bool

    def __call__(self, max_running: int | None) -> Shape:
        if not self.usual.generates:
            return self.usual
        running, kinds = max_running or self.usual.max_running, layer_kinds(self.config)
        caches = self._caches(kinds, running)
        weights = sum(layer.weights for layer in self.usual.layers) // len(kinds)
        return replace(
            self.usual,
            layers=tuple(Layer(weights, caches=caches[kind]) for kind in kinds),
            max_running=running,
            wanted_cache=lambda context: wanted_cache(context, running, on_cuda=self.on_cuda),
        )

    def _caches(self, kinds: list[Kind], running: int) -> dict[Kind, tuple[Buffer, ...]]:
        inputs, matrices = state_numbers(self.config)
        one = inputs * self.width + matrices * 4
        slots = slot_count(running, one * sum(kind in ("state", "both") for kind in kinds))
        state = Buffer(one * (slots + 1))
        whole = Buffer(per_token=cached_bytes(self.config, self.spec, self.width))
        return {
            "attention": (whole,),
            "window": self._window(whole, running),
            "state": (state,),
            "both": (whole, state),
            "nothing": (),
        }

    def _window(self, whole: Buffer, running: int) -> tuple[Buffer, ...]:
        window, size = first(self.config, "sliding_window"), whole.per_token
        longest = self.spec.longest_context(self.usual.trained_context, self.usual.intended_context)
        if not 0 < window < longest or self.spec.tensor_parallel > 1:
            return (whole,)
        start, growth = window_bounds(window, running, batch_tokens(self.spec, self.on_cuda))
        return (
            Buffer(per_token=(1 - WINDOW_SHARE) * size, most=start * size),
            Buffer(per_token=WINDOW_SHARE * size, most=growth * size),
        )


class Fit:
    """A first plan, made before the weights are read, and a last one once they are known."""

    def __init__(
        self, shape_for: Callable[[int | None], Shape], memory: Memory, spec: ModelSpec
    ) -> None:
        self._shape_for, self._memory, self._spec = shape_for, memory, spec
        self.first = plan(shape_for, memory, spec)

    def last(self, most: int, cache_tokens: int) -> Plan:
        """For the longest context that the model turns out to take, and the pool that it gets."""

        def shape_for(max_running: int | None) -> Shape:
            shape = self._shape_for(max_running)
            return replace(shape, trained_context=most, wanted_cache=lambda _: cache_tokens)

        return plan(shape_for, self._memory, self._spec)
