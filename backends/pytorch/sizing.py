"""How large a cache a loaded model gets, from its settings and the memory that is free."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from backends.base import Plan
from backends.errors import LoadError
from backends.planning.offer import offered_memory
from backends.planning.shape import WORKING_CONTEXT
from backends.pytorch.attention import Layer
from backends.pytorch.cache import bytes_per_token, widest_window
from backends.pytorch.devices import free_device_bytes
from backends.pytorch.footprint import wanted_cache
from backends.pytorch.limits import Limits, batch_tokens, slot_count, window_tokens
from backends.pytorch.mixers import state_shapes
from backends.pytorch.states import state_bytes
from backends.spec import KVCache, ModelSpec
from backends.system.hardware import available_memory

log = logging.getLogger(__name__)

_CHECKPOINT_SHARE_OF_MEMORY = 16


@dataclass(frozen=True)
class Costs:
    """In bytes: a token in the layers without a window, one in those with, and a slot's state."""

    whole: int
    windowed: int
    state: int
    window: int

    @classmethod
    def of(cls, model: Any, layers: Sequence[Layer], kind: KVCache) -> Self:
        every = bytes_per_token(layers, model.dtype, kind)
        windowed = bytes_per_token([each for each in layers if each.window], model.dtype, kind)
        state = state_bytes(state_shapes(model), model.dtype)
        return cls(every - windowed, windowed, state, widest_window(layers))

    def size(self, limits: Limits) -> int:
        states = self.state * (slot_count(limits.max_running, self.state) + 1)
        windows = self.windowed * (limits.window_tokens or limits.cache_tokens)
        return self.whole * limits.cache_tokens + windows + states


def choose_limits(
    spec: ModelSpec, device: torch.device, context: int, costs: Costs, plan: Plan | None
) -> Limits:
    context = min(context, plan.context) if plan else context
    on_gpu, free = device.type == "cuda", _free_bytes(spec, device)
    max_running = plan.max_running if plan else spec.max_running or (256 if on_gpu else 64)
    wanted = plan.cache_tokens if plan else wanted_cache(context, max_running, on_cuda=on_gpu)
    # A checkpoint would have to be gathered from every rank, so there windows keep all tokens.
    window = costs.window if costs.window < context and spec.tensor_parallel == 1 else 0

    def limits_for(tokens: int) -> Limits:
        batch = min(batch_tokens(spec, on_gpu), tokens)
        windows = window_tokens(window, tokens, max_running, batch)
        return Limits(min(context, tokens), tokens, max_running, batch, spec.kv_cache, windows)

    def affordable(share: float) -> int:
        sizes = range(1, wanted + 1)
        return bisect_right(sizes, free * share, key=lambda size: costs.size(limits_for(size)))

    tokens = affordable(spec.memory_fraction or (0.8 if on_gpu else 0.5))
    # The default share gives way to a context that can be worked with.
    if not spec.memory_fraction and (context >= WORKING_CONTEXT or costs.state):
        tokens = max(tokens, min(WORKING_CONTEXT, affordable(0.9)))
    limits = limits_for(tokens := spec.cache_tokens or tokens)
    if (size := costs.size(limits)) > free:
        setting = "cache_tokens" if spec.cache_tokens else "max_running"
        raise LoadError(
            f"`{setting}` needs {size / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free"
        )
    if tokens < context:
        if spec.context or tokens < 16:
            raise LoadError(
                f"the KV pool holds {tokens} tokens and must be at least `context` "
                f"({context}); lower that, or raise `cache_tokens` or `memory_fraction`"
            )
        if plan is None:
            log.warning("memory is short, so the context is %d tokens", tokens)
    return replace(limits, checkpoint_bytes=_checkpoint_bytes(spec))


def _free_bytes(spec: ModelSpec, device: torch.device) -> int:
    free = free_device_bytes(device) or available_memory()
    if spec.tensor_parallel == 1:
        return free
    # The ranks' pools must be equal.
    least = torch.tensor(free, device=device)
    torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN)
    return int(least) // (1 if device.type == "cuda" else spec.tensor_parallel)


def _checkpoint_bytes(spec: ModelSpec) -> int:
    if spec.checkpoint_memory is None:
        memory = offered_memory(spec)
        return memory.host // _CHECKPOINT_SHARE_OF_MEMORY // memory.copies
    return spec.checkpoint_memory
