"""A decoder layer for Llama's family in a dozen operations, where transformers takes fifty.

A step of a small model on a CPU, and of one stream on a GPU, is bound by that count. The
weights and everything around the layers remain transformers', and loading checks that the
logits are unchanged.
"""

from typing import Any

from torch import Tensor, nn

from backends.pytorch.attention import Step
from backends.pytorch.layer_ops import Norm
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


class FusedLayer(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self._size: int = attention.head_dim
        self._attention_norm = Norm(layer.input_layernorm)
        self._qkv = Projection(attention.q_proj, attention.k_proj, attention.v_proj)
        self._head_norms = [
            Norm(getattr(attention, name))
            for name in ("q_norm", "k_norm")
            if hasattr(attention, name)
        ]
        self._output = Projection(attention.o_proj)
        self._mlp_norm = Norm(layer.post_attention_layernorm)
        self._gate_up = Projection(mlp.gate_proj, mlp.up_proj)
        self._down = Projection(mlp.down_proj)

    def forward(
        self, states: Tensor, *, position_embeddings: tuple[Tensor, Tensor], step: Step, **_: Any
    ) -> Tensor:
        """Adds to `states` in place."""
        hidden, ops = states[0], step.ops
        layer, pool = step.next_layer()
        qkv = ops.project(hidden, self._attention_norm, self._qkv).view(len(hidden), -1, self._size)
        query = ops.rotate_and_store(qkv, self._head_norms, position_embeddings, pool)
        ops.add_projected(hidden, step.method(layer, query, pool).flatten(1), self._output)
        gated = ops.project_gated(hidden, self._mlp_norm, self._gate_up)
        ops.add_projected(hidden, gated, self._down)
        return states
