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
            layers[index] = FusedLayer(layers[index], f"model.layers.{index}")


def rope_frequencies(model: Any) -> Tensor | None:
    """Only for fused layers, whose keys are known to be rotated whole, and last of all."""
    is_fused = any(isinstance(module, FusedLayer) for module in model.modules())
    frequencies: Tensor | None = model.model.rotary_emb.inv_freq if is_fused else None
    return frequencies


class FusedLayer(nn.Module):
    def __init__(self, layer: Any, name: str) -> None:
        super().__init__()
        attention = layer.self_attn

        def joined(block: str, *kinds: str) -> Projection:
            paths = [f"{block}.{kind}_proj" for kind in kinds]
            return Projection({f"{name}.{path}": layer.get_submodule(path) for path in paths})

        self._size: int = attention.head_dim
        self._attention_norm = Norm(layer.input_layernorm)
        self._qkv = joined("self_attn", "q", "k", "v")
        self._head_norms = [
            Norm(getattr(attention, name))
            for name in ("q_norm", "k_norm")
            if hasattr(attention, name)
        ]
        self._output = joined("self_attn", "o")
        self._mlp_norm = Norm(layer.post_attention_layernorm)
        self._gate_up = joined("mlp", "gate", "up")
        self._down = joined("mlp", "down")
        self.projections = self._qkv, self._output, self._gate_up, self._down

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
