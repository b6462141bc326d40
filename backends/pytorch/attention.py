"""The attention function that transformers calls in place of its own.

The model sees one packed row of tokens and no mask. What each token may attend to is known
to the `Step` that travels down to every layer as a keyword argument.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

from backends.errors import LoadError
from backends.pytorch.layer_ops import LayerOps
from backends.pytorch.pool import Pool

NAME = "hearthgate"
# Arguments that change the result in ways that neither of our paths implements.
_REFUSED = {"position_bias": "an attention bias", "alibi": "ALiBi"}


@dataclass(frozen=True)
class Layer:
    """One attention call of a forward pass."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None
    softcap: float | None = None
    # For each head, the score of a key that every token sees and that has no value.
    sinks: Tensor | None = field(default=None, compare=False)


class Method(Protocol):
    def __call__(self, layer: Layer, query: Tensor, pool: Pool, /) -> Tensor:
        """`query` and the result are [tokens, heads, size]; `pool` already has the new tokens."""


class Call(NamedTuple):
    """What one attention call of a pass works with. Its new tokens go to `cells`."""

    layer: Layer
    pool: Pool
    method: Method
    cells: Tensor


class Step:
    """One forward pass. Attention layers are told apart by the order in which they call."""

    method: Method

    def __init__(self, calls: Iterable[Call], ops: LayerOps) -> None:
        self.ops = ops
        self._upcoming = iter(calls)

    def next_layer(self) -> tuple[Layer, Pool]:
        """It also points `method` and `ops` at that layer's cells."""
        layer, pool, self.method, self.ops.cells = next(self._upcoming)
        return layer, pool


class Survey:
    """Stands in for a Step once, to learn what the model's layers ask for."""

    def __init__(self) -> None:
        self.layers: list[Layer] = []

    def record(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> None:
        for name, what in _REFUSED.items():
            if options.get(name) is not None:
                raise LoadError(f"it uses {what}")
        if key.shape != value.shape or key.shape[2] != query.shape[2]:
            raise LoadError("its keys and values differ in shape, as in latent attention")
        _, heads, _, size = query.shape
        scale = options.get("scaling") or size**-0.5
        window, softcap = options.get("sliding_window"), options.get("softcap")
        sinks = options.get("s_aux")
        sinks = None if sinks is None else sinks.float()
        self.layers.append(Layer(heads, key.shape[1], size, scale, window, softcap, sinks))


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    step: Step | Survey | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if step is None or attention_mask is not None:
        raise LoadError("its attention layers cannot be given a cache")
    if isinstance(step, Survey):
        if not getattr(module, "is_causal", True):
            raise LoadError("its attention looks both ways")
        step.record(query, key, value, options)
        return torch.zeros_like(query).transpose(1, 2).contiguous(), None
    layer, pool = step.next_layer()
    step.ops.store(pool, torch.cat([key[0].transpose(0, 1), value[0].transpose(0, 1)], dim=1))
    return step.method(layer, query[0].transpose(0, 1), pool)[None], None


AttentionInterface.register(NAME, _attention)
