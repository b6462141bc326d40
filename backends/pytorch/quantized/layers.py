"""The modules that stand in a model where its weights are quantised."""

from typing import Any

import torch
from torch import Tensor, nn

from backends.base import TensorInfo
from backends.pytorch.quantized.matrix import Matrix


class QuantizedLinear(nn.Module):
    """A linear layer, or with a stack of matrices, one projection of a layer's experts."""

    def __init__(self, matrix: Matrix, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.matrix, self.shape, self.dtype = matrix, matrix.shape, dtype
        self.out_features, self.in_features = matrix.shape[-2:]
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
        # The matrix itself, or its kernels once `use_kernels` has checked them.
        self.method: Any = matrix

    @property
    def weight(self) -> Tensor:
        """For the few models that reach into a layer. It is unpacked anew each time."""
        return self.matrix.dense(self.dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.method.product(inputs.reshape(-1, self.in_features))
        if self.bias is not None:
            outputs += self.bias
        return outputs.view(*inputs.shape[:-1], self.out_features)

    def grouped(self, rows: Tensor, experts: Tensor) -> Tensor:
        """`experts` has each row's, and is sorted."""
        outputs: Tensor = self.method.grouped_product(rows, experts)
        return outputs


def quantized_layers(model: nn.Module) -> dict[str, QuantizedLinear]:
    return {name: each for name, each in model.named_modules() if isinstance(each, QuantizedLinear)}


def quantized_tensors(model: nn.Module) -> list[TensorInfo]:
    """What its parameters leave out."""
    matrices = {
        name + ".weight" * (len(layer.shape) == 2): layer.matrix
        for name, layer in quantized_layers(model).items()
    }
    return [TensorInfo(name, m.shape, m.kind.upper(), m.nbytes) for name, m in matrices.items()]


def use_kernels(model: nn.Module, wanted: bool) -> None:
    """Raises if a kernel does not run here, or differs from the plain product."""
    layers = list(quantized_layers(model).values())
    for layer in layers:
        layer.method = layer.matrix
    if wanted and layers:
        from backends.pytorch.quantized.products import checked_kernels

        methods = checked_kernels([layer.matrix for layer in layers], layers[0].dtype)
        for layer, method in zip(layers, methods, strict=True):
            layer.method = method
