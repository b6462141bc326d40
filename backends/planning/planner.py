"""From a model's shape, a machine's memory and the settings to a plan. It reads nothing else."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from backends.base import Plan
from backends.errors import LoadError
from backends.planning import wording
from backends.planning.memory import Memory
from backends.planning.placement import Offload, Placement, best_placement, place
from backends.planning.shape import LEAST_CONTEXT, MODEST_CONTEXT, WORKING_CONTEXT, Shape
from backends.spec import ModelSpec

_INT8_SIZE = {"auto": 0.53, "float16": 0.53, "mixed": 0.69}


def plan(shape_for: Callable[[int | None], Shape], memory: Memory, spec: ModelSpec) -> Plan:
    """`shape_for` takes a `max_running`, or None for the backend's own. Raises LoadError."""
    usual = shape_for(spec.max_running)
    shape = usual if spec.max_running else _with_affordable_places(usual, shape_for, memory, spec)
    fit = _Fit(shape, memory, spec)
    if not (least := fit.least_context()):
        raise LoadError(_refusal(fit))
    context, tokens, placement = fit.grow(least)
    chosen = Plan(
        context=context,
        cache_tokens=tokens if shape.generates else 0,
        max_running=shape.max_running,
        gpu_layers=placement.layers,
        cpu_experts=placement.offload.cpu_experts,
        host_bytes=placement.host_bytes,
        gpu_bytes=() if memory.is_unified else placement.gpu_bytes,
    )
    whole = place(
        shape, memory, spec, tokens, Offload(len(shape.layers) + 1 if memory.gpus else 0, 0)
    )
    reasons = wording.reasons(chosen, shape, memory, spec, sum(whole.gpu_bytes), usual.max_running)
    return replace(chosen, reasons=reasons)


def _with_affordable_places(
    shape: Shape, shape_for: Callable[[int], Shape], memory: Memory, spec: ModelSpec
) -> Shape:
    """Each place for a reply may have a window or a state, which must not crowd out the rest."""
    fastest, tokens = sum(memory.gpus) or memory.host, _Fit(shape, memory, spec).working
    left = fastest - shape.weights + (shape.experts if memory.gpus else 0)
    most = max(left / 4, fastest / 16)
    if shape.generates and shape.cache_size(tokens) > most:
        most += shape_for(1).cache_size(tokens)
        while shape.max_running > 1 and shape.cache_size(tokens) > most:
            shape = shape_for(shape.max_running // 2)
    return shape


class _Fit:
    def __init__(self, shape: Shape, memory: Memory, spec: ModelSpec) -> None:
        self.shape, self.memory, self.spec = shape, memory, spec
        self.usable = memory.usable()
        longest = spec.longest_context(shape.trained_context, shape.intended_context)
        self.longest = min(longest, self._tokens(shape.wanted_cache(longest)))
        self.shortest = spec.context or min(self.longest, LEAST_CONTEXT)
        self.working = min(self.longest, WORKING_CONTEXT if shape.generates else MODEST_CONTEXT)

    def placement(self, context: int, memory: Memory) -> Placement:
        return best_placement(self.shape, memory, self.spec, self._tokens(context))

    def least_context(self) -> int | None:
        """The context that decides what goes where. None if not even the shortest fits."""
        working = self.spec.context or self.working
        modest = self.spec.context or min(working, MODEST_CONTEXT)
        tries = [(self.usable, self.shortest, modest)]
        # Replicas on one GPU load at once, and would each give up layers for room that is there.
        if self.memory.gpu_copies == 1 or not self.memory.gpus:
            tries.insert(0, (self.usable.own(), modest, working))
        for memory, low, high in tries:
            if found := _largest(low, high, lambda n, m=memory: self.placement(n, m).fits(m)):  # type: ignore[misc]
                return found
        return None

    def grow(self, least: int) -> tuple[int, int, Placement]:
        """The context and then the cache take what is to spare, with no layer moved for them."""
        start, own = self.placement(least, self.usable), self.usable.own()
        share = own.share(self.shape.weights, start.host_bytes, start.gpu_bytes)

        def placed(tokens: int) -> Placement:
            room = own if tokens <= self.working else share
            return place(self.shape, room, self.spec, tokens, start.offload)

        def fits(tokens: int) -> bool:
            return placed(tokens).fits(own if tokens <= self.working else share)

        context = _largest(least, self.longest, lambda n: fits(self._tokens(n))) or least
        most = self._tokens(self.shape.wanted_cache(context) if self.shape.generates else context)
        if tokens := _largest(self._tokens(context), most, fits):
            return context, tokens, placed(tokens)
        return context, self._tokens(context), start

    def _tokens(self, context: int) -> int:
        return (self.spec.cache_tokens or context) if self.shape.generates else context


def _largest(low: int, high: int, fits: Callable[[int], bool]) -> int | None:
    """Between the two ends it is a round number, so that it seldom changes between starts."""
    steps = [*range(1024, 16_384, 1024), *range(16_384, high, 4096)]
    sizes = [low, *(each for each in steps if low < each < high), high]
    count = bisect_left(sizes, True, key=lambda size: not fits(size))
    return sizes[count - 1] if count else None


def _refusal(fit: _Fit) -> str:
    shape, spec = fit.shape, fit.spec

    def context_with(shape: Shape, **changes: object) -> int | None:
        other = _Fit(shape, fit.memory, spec.model_copy(update=changes))
        return (least := other.least_context()) and other.grow(least)[0]

    fixes = []
    if (spec.context or spec.cache_tokens) and (
        context := context_with(shape, context=None, cache_tokens=None, max_context=fit.longest)
    ):
        fixes.append(f"`context = {context}`" + " and no `cache_tokens`" * bool(spec.cache_tokens))
    if (size := _INT8_SIZE.get(spec.kv_cache)) and context_with(shape.with_caches_scaled(size)):
        fixes.append('`kv_cache = "int8"`')
    own = [
        f"`{name}`"
        for name in ("gpu_layers", "cpu_experts", "tensor_split")
        if name in spec.for_backend()
    ]
    if own and context_with(shape, gpu_layers=-1, cpu_experts=None, tensor_split=[]):
        fixes.append(f"no {' or '.join(own)}")
    placement = fit.placement(fit.shortest, fit.usable)
    return wording.refusal(shape, fit.memory, placement, fit.shortest, fixes)
