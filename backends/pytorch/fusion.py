"""A decoder layer for Llama's family in a dozen operations, where transformers takes fifty.

A step of a small model on a CPU, and of one stream on a GPU, is bound by that count. The
weights and everything around the layers remain transformers', and loading checks that the
logits are unchanged.
"""

from typing import Any

from torch import Tensor, nn

from backends.pytorch.attention import Step
from backends.pytorch.layer_ops import Norm
from backends.pytorch.linear import Projection, can_project

_FAMILY = ("llama", "mistral", "qwen2", "qwen3")
_JOINED = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)


def fuse_layers(model: Any) -> None:
    config = model.config.get_text_config()
    is_stock = type(model).__module__.startswith("transformers.models.")
    if is_stock and config.model_type in _FAMILY and config.hidden_act == "silu":
        layers = model.get_decoder().layers
        path = next(name for name, module in model.named_modules() if module is layers)
        # One at a time, so that only one layer's weights exist twice.
        for index in range(len(layers)):
            if _is_understood(layers[index]):
                layers[index] = FusedLayer(layers[index], f"{path}.{index}")


def _is_understood(layer: nn.Module) -> bool:
    return all(can_project([layer.get_submodule(path) for path in paths]) for paths in _JOINED)


def rope_frequencies(model: Any) -> Tensor | None:
    """Only for fused layers, whose keys are known to be rotated whole, and last of all."""
    is_fused = any(isinstance(module, FusedLayer) for module in model.modules())
    frequencies: Tensor | None = model.get_decoder().rotary_emb.inv_freq if is_fused else None
    return frequencies


class FusedLayer(nn.Module):
    def __init__(self, layer: Any, name: str) -> None:
        super().__init__()
        attention = layer.self_attn
        self.projections = [
            Projection({f"{name}.{path}": layer.get_submodule(path) for path in paths})
            for paths in _JOINED
        ]
        self._qkv, self._output, self._gate_up, self._down = self.projections
        # So that they are found among the model's modules.
        weights = (projection.weight for projection in self.projections)
        self.quantized = nn.ModuleList(each for each in weights if isinstance(each, nn.Module))
        self._size: int = attention.head_dim
        self._attention_norm = Norm(layer.input_layernorm)
        self._head_norms = [
            Norm(getattr(attention, name))
            for name in ("q_norm", "k_norm")
            if hasattr(attention, name)
        ]
        self._mlp_norm = Norm(layer.post_attention_layernorm)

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
