"""Matrix products with the few rows that a decode step has.

torch sends float32 products to MKL, which on AMD processors takes twice as long as oneDNN
for up to a few dozen rows. So on x86 they go to oneDNN, which torch also ships.
"""

import os
import platform
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from backends.pytorch.quantized.layers import QuantizedLinear
from backends.pytorch.quantized.matrix import can_join, join

# The number of rows that oneDNN lays a matrix out for. It serves any other number too.
_TYPICAL_ROWS = 16

# oneDNN and torch each keep the code for 1,024 shapes of product, which comes to 700 MB as steps
# of every size go by. They read these at the first product.
for _name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_name, "128")


def _suits_onednn(weight: Tensor) -> bool:
    if weight.device.type != "cpu" or platform.machine() != "x86_64":
        return False
    if not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return False
    is_bfloat16 = weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return bool(weight.dtype == torch.float32 or is_bfloat16)


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if inputs.numel() == 0:
        return inputs.new_empty((*inputs.shape[:-1], len(weight)))
    result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return result


def _laid_out(weight: Tensor) -> Tensor:
    result: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    return result


def reroute_linears(model: nn.Module, *, lay_out: bool = False) -> None:
    """Laying weights out is faster still, but would copy one that is tied to the embeddings."""
    for module in model.modules():
        if type(module) is nn.Linear and _suits_onednn(module.weight):
            if lay_out:
                module.weight = nn.Parameter(_laid_out(module.weight.data), requires_grad=False)
            linear = partial(_onednn_linear, weight=module.weight, bias=module.bias)
            vars(module)["forward"] = linear


def can_project(linears: Sequence[nn.Module]) -> bool:
    """Only of layers that we know to do no more than multiply, and that are stored alike."""
    if len({getattr(each, "bias", None) is None for each in linears}) > 1:
        return False
    if all(type(each) is QuantizedLinear for each in linears):
        return can_join([each.matrix for each in linears if isinstance(each, QuantizedLinear)])
    # Other libraries keep their scales in a subclass of the layer or of its weight, or in a hook.
    return all(
        type(each) is nn.Linear
        and type(each.weight) is nn.Parameter
        and each.weight.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and not (each._forward_hooks or each._forward_pre_hooks or "forward" in vars(each))
        for each in linears
    )


class Projection:
    """Linear layers that have one input, as one matrix, dense or quantised."""

    def __init__(self, linears: dict[str, Any]) -> None:
        layers = list(linears.values())
        biases = [layer.bias.data for layer in layers if layer.bias is not None]
        self.bias = torch.cat(biases) if biases else None
        # The linears' names in the model, and which outputs are whose.
        ends = accumulate((layer.out_features for layer in layers), initial=0)
        self.parts = {
            name: slice(*span) for name, span in zip(linears, pairwise(ends), strict=True)
        }
        self.weight: Tensor | QuantizedLinear
        if isinstance(layers[0], QuantizedLinear):
            matrix = join([layer.matrix for layer in layers])
            self.weight = QuantizedLinear(matrix, self.bias, layers[0].dtype)
            return
        weights = [layer.weight.data.contiguous() for layer in layers]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        self.weight = _laid_out(weight) if _suits_onednn(weight) else weight

    def apply(self, inputs: Tensor) -> Tensor:
        if isinstance(self.weight, QuantizedLinear):
            return self.weight.forward(inputs)
        linear = _onednn_linear if self.weight.is_mkldnn else functional.linear
        return linear(inputs, self.weight, self.bias)

    def add_to(self, residual: Tensor, inputs: Tensor) -> None:
        if isinstance(self.weight, Tensor) and not self.weight.is_mkldnn and self.bias is None:
            residual.addmm_(inputs, self.weight.T)
        else:
            residual += self.apply(inputs)
