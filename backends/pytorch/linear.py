"""Matrix products with the few rows that a decode step has.

torch sends float32 products to MKL, which on AMD processors takes twice as long as oneDNN
for up to a few dozen rows. So on x86 they go to oneDNN, which torch also ships.
"""

import os
import platform
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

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


class Projection:
    """Linear layers that have one input, as one matrix."""

    def __init__(self, linears: dict[str, nn.Linear]) -> None:
        weights = [linear.weight.data.contiguous() for linear in linears.values()]
        biases = [linear.bias.data for linear in linears.values() if linear.bias is not None]
        self.weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        self.bias = torch.cat(biases) if biases else None
        # The linears' names in the model, and which outputs are whose.
        ends = accumulate(map(len, weights), initial=0)
        self.parts = {
            name: slice(*span) for name, span in zip(linears, pairwise(ends), strict=True)
        }
        if _suits_onednn(self.weight):
            self.weight = _laid_out(self.weight)

    def apply(self, inputs: Tensor) -> Tensor:
        linear = _onednn_linear if self.weight.is_mkldnn else functional.linear
        return linear(inputs, self.weight, self.bias)

    def add_to(self, residual: Tensor, inputs: Tensor) -> None:
        if self.weight.is_mkldnn or self.bias is not None:
            residual += self.apply(inputs)
        else:
            residual.addmm_(inputs, self.weight.T)
