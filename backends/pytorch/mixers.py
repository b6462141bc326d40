"""Forward passes for transformers' recurrent layers, whose own take one sequence to a row.

The projections and norms remain transformers' modules. Long chunks go to its functions too, which
on the fast path call flash-linear-attention or mamba-ssm where those are installed.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from backends.errors import LoadError
from backends.pytorch.recurrence import Recurrence, Rule, Terms
from backends.pytorch.states import StateShape

Mix = Callable[[Any, Tensor, Recurrence], Tensor]

# Mamba 2's reference computes a square of this size for each head.
_MAMBA_BLOCK = 64
# Some versions of transformers hand no keyword arguments down to these layers.
_recurrence: ContextVar[Recurrence | None] = ContextVar("recurrence", default=None)


@contextmanager
def mixing(recurrence: Recurrence | None) -> Iterator[None]:
    """For one pass. Outside one, as when attention is surveyed, these layers do nothing."""
    earlier = _recurrence.set(recurrence)
    try:
        yield
    finally:
        _recurrence.reset(earlier)


def replace_mixers(model: Any) -> None:
    for module in model.get_decoder().modules():
        name = type(module).__name__
        if name in _MIXERS:
            vars(module)["forward"] = partial(_forward, _MIXERS[name], module)
        elif any(isinstance(child, nn.Conv1d) for child in module.children()):
            raise LoadError(f"it has {name} layers")


def state_shapes(model: Any) -> dict[nn.Module, StateShape]:
    return {each: _shape(each) for each in model.modules() if type(each).__name__ in _MIXERS}


def _shape(layer: Any) -> StateShape:
    mix = _MIXERS[type(layer).__name__]
    convolution = layer.conv if mix is _short_convolution else layer.conv1d
    inputs = convolution.kernel_size[0] - 1, convolution.in_channels
    if mix is _short_convolution:
        return StateShape(inputs)
    if mix is _delta_net:
        return StateShape(inputs, (layer.num_v_heads, layer.head_k_dim, layer.head_v_dim))
    return StateShape(inputs, (layer.num_heads, layer.ssm_state_size, layer.head_dim))


def _forward(mix: Mix, layer: Any, hidden_states: Tensor, **_: Any) -> Tensor:
    if not (recurrence := _recurrence.get()):
        return hidden_states
    mixed = mix(layer, hidden_states[0], recurrence)
    outputs: Tensor = layer.out_proj(mixed.to(hidden_states.dtype)[None])
    return outputs


def _short_convolution(layer: Any, hidden: Tensor, recurrence: Recurrence) -> Tensor:
    before, after, inputs = layer.in_proj(hidden).chunk(3, -1)
    return recurrence.convolve(layer, layer.conv, before * inputs).mul_(after)


def _delta_net(layer: Any, hidden: Tensor, recurrence: Recurrence) -> Tensor:
    inputs, gate, strength, rate = _delta_projections(layer, hidden)
    inputs = ACT2FN[layer.activation](recurrence.convolve(layer, layer.conv1d, inputs))
    shared, value = inputs.split([2 * layer.key_dim, layer.value_dim], -1)
    shared = shared.float().unflatten(-1, (-1, layer.head_k_dim))
    query, key = (shared * (shared.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).chunk(2, 1)
    decay = -layer.A_log.float().exp() * functional.softplus(rate.float() + layer.dt_bias)
    value = value.unflatten(-1, (-1, layer.head_v_dim))
    terms = Terms(query * layer.head_k_dim**-0.5, key, value, decay, strength.sigmoid())
    rule = Rule(True, partial(_delta_in_blocks, recurrence.has_kernel))
    outputs = recurrence.scan(layer, terms, rule)
    normed: Tensor = layer.norm(outputs.flatten(0, 1), gate.reshape(-1, layer.head_v_dim))
    return normed.view(len(hidden), -1)


def _delta_projections(layer: Any, hidden: Tensor) -> list[Tensor]:
    if hasattr(layer, "in_proj_qkv"):
        return [getattr(layer, f"in_proj_{name}")(hidden) for name in ("qkv", "z", "b", "a")]
    # Qwen3-Next's lie in two matrices, ordered by head.
    parts = layer.fix_query_key_value_ordering(
        layer.in_proj_qkvz(hidden[None]), layer.in_proj_ba(hidden[None])
    )
    flat = [each[0].flatten(1) for each in parts]
    return [torch.cat(flat[:3], -1), *flat[3:]]


def _fast_or_plain(function: Callable[..., Any], is_fast: bool) -> Any:
    """transformers wraps its own code in a call to the library, which is checked against it."""
    return function if is_fast else inspect.unwrap(function)


def _delta_in_blocks(is_fast: bool, terms: Terms, matrices: Tensor) -> tuple[Tensor, Tensor]:
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    query, key, value, decay, strength = (each[None] for each in terms)
    sharing = value.shape[2] // key.shape[2]
    # It scales the queries itself.
    query = query * key.shape[-1] ** 0.5
    query, key = (each.to(value.dtype).repeat_interleave(sharing, 2) for each in (query, key))
    outputs, after = _fast_or_plain(torch_chunk_gated_delta_rule, is_fast)(
        query, key, value, decay, strength, initial_state=matrices[None], output_final_state=True
    )
    return outputs[0], after[0]


def _mamba(layer: Any, hidden: Tensor, recurrence: Recurrence) -> Tensor:
    gate, outputs = _mamba_scan(layer, layer.in_proj(hidden), recurrence)
    normed: Tensor = layer.norm(outputs, gate)
    return normed


def _falcon_mamba(layer: Any, hidden: Tensor, recurrence: Recurrence) -> Tensor:
    projected = layer.in_proj(hidden * layer.ssm_in_multiplier) * layer.mup_vector.flatten()
    gate, outputs = _mamba_scan(layer, projected.to(hidden.dtype), recurrence)
    if not layer.mamba_rms_norm:
        return outputs * functional.silu(gate)
    normed: Tensor = layer.norm(outputs[None], gate[None])[0]
    return normed


def _mamba_scan(layer: Any, projected: Tensor, recurrence: Recurrence) -> tuple[Tensor, Tensor]:
    """The gate, and the outputs that it is for."""
    size, shared = layer.intermediate_size, layer.n_groups * layer.ssm_state_size
    gate, inputs, rate = torch.split(projected, [size, layer.conv_dim, layer.num_heads], -1)
    inputs = ACT2FN[layer.activation](recurrence.convolve(layer, layer.conv1d, inputs))
    value, key, query = inputs.split([size, shared, shared], -1)
    query, key = (each.unflatten(-1, (layer.n_groups, -1)) for each in (query, key))
    value = value.unflatten(-1, (layer.num_heads, -1))
    rate = functional.softplus(rate.float() + layer.dt_bias).clamp(*layer.time_step_limit)
    fading = -layer.A_log.float().exp()
    rule = Rule(False, partial(_mamba_in_blocks, recurrence.has_kernel, fading))
    outputs = recurrence.scan(layer, Terms(query, key, value, rate * fading, rate), rule)
    return gate, outputs.addcmul(value, layer.D[:, None]).flatten(1)


def _mamba_in_blocks(
    is_fast: bool, fading: Tensor, terms: Terms, matrices: Tensor
) -> tuple[Tensor, Tensor]:
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

    query, key, value, _, rate = (each[None] for each in terms)
    outputs, after = _fast_or_plain(mamba2_chunk_scan, is_fast)(
        *(value, rate, fading, key, query, _MAMBA_BLOCK),
        initial_states=matrices.mT.contiguous()[None],
        return_final_states=True,
    )
    return outputs[0], after[0].mT


_MIXERS: dict[str, Mix] = {
    "Lfm2ShortConv": _short_convolution,
    "Lfm2MoeShortConv": _short_convolution,
    "Qwen3NextGatedDeltaNet": _delta_net,
    "Qwen3_5GatedDeltaNet": _delta_net,
    "Qwen3_5MoeGatedDeltaNet": _delta_net,
    "Mamba2Mixer": _mamba,
    "BambaMixer": _mamba,
    "GraniteMoeHybridMambaLayer": _mamba,
    "NemotronHMamba2Mixer": _mamba,
    "FalconH1Mixer": _falcon_mamba,
}
