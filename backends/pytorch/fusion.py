"""A decoder layer for Llama's family in a dozen operations, where transformers takes fifty.

A step of a small model on a CPU, and of one stream on a GPU, is bound by that count. The
weights and everything around the layers remain transformers', and loading checks that the
logits are unchanged.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from backends.pytorch.attention import Step
from backends.pytorch.linear import Projection

_FAMILY = ("llama", "mistral", "qwen2", "qwen3")


def fuse_layers(model: Any) -> None:
    config = model.config
    is_stock = type(model).__module__.startswith("transformers.models.")
    if is_stock and config.model_type in _FAMILY and config.hidden_act == "silu":
        layers = model.model.layers
        # One at a time, so that only one layer's weights exist twice.
        for index in range(len(layers)):
            layers[index] = FusedLayer(layers[index])


class _Norm:
    def __init__(self, norm: Any) -> None:
        self._arguments = (norm.weight.shape, norm.weight.data, norm.variance_epsilon)

    def apply(self, inputs: Tensor) -> Tensor:
        return torch.rms_norm(inputs, *self._arguments)


class FusedLayer(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self._size: int = attention.head_dim
        self._heads: int = attention.q_proj.out_features // self._size
        self._rotated_heads: int = self._heads + attention.k_proj.out_features // self._size
        self._attention_norm = _Norm(layer.input_layernorm)
        self._qkv = Projection(attention.q_proj, attention.k_proj, attention.v_proj)
        self._head_norms = [
            _Norm(getattr(attention, name))
            for name in ("q_norm", "k_norm")
            if hasattr(attention, name)
        ]
        self._output = Projection(attention.o_proj)
        self._mlp_norm = _Norm(layer.post_attention_layernorm)
        self._gate_up = Projection(mlp.gate_proj, mlp.up_proj)
        self._down = Projection(mlp.down_proj)

    def forward(
        self, states: Tensor, *, position_embeddings: tuple[Tensor, Tensor], step: Step, **_: Any
    ) -> Tensor:
        """Adds to `states` in place."""
        hidden = states[0]
        qkv = self._qkv.apply(self._attention_norm.apply(hidden)).view(len(hidden), -1, self._size)
        query, rotated = qkv[:, : self._heads], qkv[:, : self._rotated_heads]
        if self._head_norms:
            for norm, heads in zip(
                self._head_norms, (query, rotated[:, self._heads :]), strict=True
            ):
                heads.copy_(norm.apply(heads))
        cos, sin = step.rotation = step.rotation or _rotation(*position_embeddings)
        swapped = rotated.roll(self._size // 2, -1)
        rotated.mul_(cos).addcmul_(swapped, sin)
        self._output.add_to(hidden, step.attend(query, qkv[:, self._heads :]).flatten(1))

        gate, up = self._gate_up.apply(self._mlp_norm.apply(hidden)).chunk(2, -1)
        self._down.add_to(hidden, functional.silu(gate).mul_(up))
        return states


def _rotation(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """With the sign moved into the sines, swapping a head's halves is a plain roll."""
    first, second = sin[0, :, None].chunk(2, -1)
    return cos[0, :, None], torch.cat([-first, second], -1)
