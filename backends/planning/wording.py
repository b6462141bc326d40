"""Says what a plan chose and why, or why there is none."""

from backends.base import Plan
from backends.planning.memory import FREE, Memory, with_margin
from backends.planning.placement import Placement
from backends.planning.shape import Shape, bits_of
from backends.spec import ModelSpec

_SUGGESTED = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q3_K_M", "Q2_K")


def size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"


def reasons(
    plan: Plan, shape: Shape, memory: Memory, spec: ModelSpec, whole: int, usual_running: int
) -> tuple[str, ...]:
    """`whole` is what the GPUs would need in order to hold all of it."""
    lines = [f"Context: {plan.context:,} tokens, {_why_this_context(plan, shape, memory, spec)}"]
    if memory.gpus:
        lines.append(f"Layers: {_layers(plan, shape, memory, spec, whole)}")
    if plan.max_running < usual_running:
        why = "since each takes memory for a window or a state of its own"
        lines.append(f"Replies at once: {plan.max_running} and not {usual_running}, {why}")
    return *lines, memory_line(plan, shape.weights, shape.cache_size(plan.cache_tokens))


def memory_line(plan: Plan, weights: int, cache: int) -> str:
    on_gpus = f"{size(sum(plan.gpu_bytes))} of GPU memory and " if any(plan.gpu_bytes) else ""
    total = f"Memory: up to {on_gpus}{size(plan.host_bytes)} of main memory"
    of_cache = f" and {size(cache)} for a cache of {plan.cache_tokens:,} tokens"
    return f"{total}, with {size(weights)} for weights{of_cache if plan.cache_tokens else ''}"


def _why_this_context(plan: Plan, shape: Shape, memory: Memory, spec: ModelSpec) -> str:
    trained = f"it was trained for {shape.trained_context:,}"
    if plan.context == shape.trained_context:
        return "all that it was trained for"
    for name in ("context", "max_context", "cache_tokens"):
        if plan.context == getattr(spec, name):
            return f"as `{name}` says; {trained}"
    if plan.context == shape.intended_context:
        return f"as its authors use it; it can take {shape.trained_context:,}"
    room = _gpu_room(memory) if any(plan.gpu_layers) else _host_room(memory)
    is_shared = memory.neighbours or memory.promised or memory.copies > 1
    others = "other models" if is_shared else "other programs" if memory.is_unified else None
    return f"what fits in {room}{f' beside {others}' if others else ''}; {trained}"


def _layers(plan: Plan, shape: Shape, memory: Memory, spec: ModelSpec, whole: int) -> str:
    count, on_gpus = len(shape.layers) + 1, sum(plan.gpu_layers)
    text = f"{'all' if on_gpus == count else f'{on_gpus} of'} {count} on the GPU"
    if len(plan.gpu_layers) > 1:
        text += f"s ({' + '.join(map(str, plan.gpu_layers))})"
    if plan.cpu_experts:
        text += f", with the experts of {plan.cpu_experts} in main memory"
    if on_gpus == count and not plan.cpu_experts:
        return text
    if with_margin(whole) <= sum(memory.gpus) and spec.for_backend().keys() & {
        "gpu_layers",
        "cpu_experts",
    }:
        return f"{text}, as its settings say"
    return f"{text}, since the whole needs {size(with_margin(whole))} of {_gpu_room(memory)}"


def refusal(
    shape: Shape, memory: Memory, placement: Placement, context: int, fixes: list[str]
) -> str:
    usable = memory.usable()
    need, free, room = placement.host_bytes, usable.host, _host_room(memory)
    if not placement.fits_gpus(usable):
        pairs = zip(placement.gpu_bytes, usable.gpus, strict=True)
        need, free = max(pairs, key=lambda pair: pair[0] - pair[1])
        room = _gpu_room(memory)
    on_one = " on one GPU" * (len(memory.gpus) > 1 and room == _gpu_room(memory))
    beyond = " beyond what the GPU takes" * (
        any(placement.gpu_bytes) and room == _host_room(memory) and not memory.is_unified
    )
    problem = (
        f"it does not fit in {room}: with {size(shape.weights)} of weights and a context of "
        f"{context:,} tokens it needs {size(with_margin(need))}{on_one}{beyond}"
    )
    if fixes:
        return f"{problem}. It would fit with {', or with '.join(fixes)}"
    advice = _smaller_weights(shape.weights - (need - free), shape.parameters)
    return f"{problem}. {advice}{_way_round(memory) if room == _host_room(memory) else ''}"


def download_refusal(
    weights: int, parameters: int, memory: Memory, room: int, uses_host: bool
) -> str:
    rooms = [_host_room(memory)] * uses_host
    rooms += [_gpu_room(memory)] * bool(memory.gpus and not memory.is_unified)
    problem = f"it was not downloaded: its {size(weights)} of weights do not fit in"
    # A fifth is for the cache and the process.
    advice = _smaller_weights(room * 4 // 5, parameters)
    return f"{problem} {' and '.join(rooms)}. {advice}{_way_round(memory) * uses_host}"


def _way_round(memory: Memory) -> str:
    """Weights can be paged in from the disk, which some prefer to a smaller model."""
    is_measured = memory.host_origin == FREE
    return ". To try it anyway, set `host_memory` above what is free" if is_measured else ""


def _smaller_weights(most: int, parameters: int) -> str:
    if most <= 0:
        return "Close other programs, or give it more memory"
    for name in _SUGGESTED:
        if 0 < (estimate := parameters * bits_of(name) / 8) <= most:
            such = f"such as this model in {name} (about {size(estimate)})"
            return f"A GGUF file of up to {size(most)} would fit, {such}"
    return f"A smaller model would fit, with up to {size(most)} of weights"


def _host_room(memory: Memory) -> str:
    return f"the {size(memory.host)} of main memory {memory.host_origin}"


def _gpu_room(memory: Memory) -> str:
    return f"the {size(sum(memory.gpus))} of GPU memory {memory.gpu_origin}"
