"""Quantises a dense weight with compressed-tensors, by rounding each number to the nearest."""

import torch
from compressed_tensors.quantization import QuantizationArgs, quantize  # type: ignore[import-untyped]
from compressed_tensors.quantization.utils import calculate_qparams  # type: ignore[import-untyped]
from torch import Tensor

from backends.pytorch.quantized.matrix import Matrix, join, pack_nibbles, stack
from backends.pytorch.quantized.schemes import group_at_load

_SETTINGS = {
    "fp8": {"num_bits": 8, "type": "float"},
    "int8": {"num_bits": 8, "type": "int"},
    "int4": {"num_bits": 4, "type": "int", "symmetric": False},
}
# How many weights are in float32 at a time.
_AT_ONCE = 1 << 24


def round_matrix(weight: Tensor, kind: str) -> Matrix:
    if weight.ndim == 3:
        return stack([round_matrix(each, kind) for each in weight])
    blocks = torch.split(weight, max(1, _AT_ONCE // weight.shape[1]))
    return join([_round(block, kind) for block in blocks])


def _round(weight: Tensor, kind: str) -> Matrix:
    group = group_at_load(kind, weight.shape[1])
    # With a row for each group, a scale for each channel is one for each group.
    rows = weight.float().reshape(-1, group)
    settings = QuantizationArgs.model_validate(_SETTINGS[kind] | {"strategy": "channel"})
    scales, zeros = calculate_qparams(*rows.aminmax(dim=1, keepdim=True), settings)
    if kind == "int4":
        scales = scales.bfloat16()
    codes = quantize(rows, scales.float(), zeros, settings, settings.pytorch_dtype())
    codes, scales = codes.view(weight.shape), scales.view(len(weight), -1)
    if kind == "int4":
        return Matrix("int4", pack_nibbles(codes + 8), scales, group, zeros.view_as(scales) + 8)
    if kind == "int8":
        return Matrix("int8", codes, scales, group)
    return Matrix("fp8", codes, scales, group, rounds_inputs=True)
