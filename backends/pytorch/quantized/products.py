"""Chooses and launches the kernel for a product with a quantised matrix."""

import logging
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import triton  # type: ignore[import-untyped]
from torch import Tensor

from backends.pytorch.quantized import kernels
from backends.pytorch.quantized.matrix import Matrix
from backends.system.logs import one_line

log = logging.getLogger(__name__)

# With more rows than these, a product is bound by arithmetic, and is left to torch's kernels.
FEW_ROWS = 128
# How many of a matrix's rows a program takes, where no tensor core does.
_STREAMED_ROWS = 4
# How many weights are unpacked at a time for such a product: a full card has little to spare.
_UNPACKED = 1 << 25
# The most that a kernel may differ from the plain product. FP8 has three bits of mantissa.
_TOLERANCE, _FP8_TOLERANCE = 0.02, 0.06


@cache
def has_fp8(device: torch.device) -> bool:
    """Triton's interpreter has it too."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


def tile(matrix: Matrix, rows: int, columns: int) -> dict[str, Any]:
    """The kernels' constants, for a program that reads so many rows and columns at a time."""
    inputs = matrix.shape[-1]
    span = math.gcd(matrix.group, inputs, 32 if matrix.is_packed else 16)
    spans = max(32, min(columns, triton.next_power_of_2(inputs))) // span
    layout = {"KIND": matrix.kind, "INPUTS": inputs, "GROUP": matrix.group}
    return layout | {"ROWS": rows, "SPANS": spans, "SPAN": span}


class Kernels:
    """A matrix's products, as `Matrix` has them in plain torch."""

    def __init__(self, matrix: Matrix, *, rounds_inputs: bool = False) -> None:
        self._matrix, self._rounds_inputs = matrix, rounds_inputs
        self._outputs, self._inputs = matrix.shape[-2:]
        codes = matrix.codes
        if matrix.kind == "fp8":
            codes = codes.view(torch.int8 if has_fp8(codes.device) else torch.uint8)
        elif matrix.is_packed:
            codes = codes.view(torch.int32)
        self._held = codes, matrix.scales, matrix.zeros, matrix.table

    def project_row(
        self,
        row: Tensor,
        output: Tensor,
        bias: Tensor | None = None,
        norm: Tensor | None = None,
        epsilon: float = 0.0,
        *,
        gated: bool = False,
        adds: bool = False,
    ) -> None:
        # A span of each row for each thread.
        constants = tile(self._matrix, _STREAMED_ROWS, 4096 if self._matrix.is_packed else 2048)
        kernels.project_row[(triton.cdiv(self._outputs, constants["ROWS"]),)](
            *(row, *self._held, self._matrix.order, bias, norm, output, epsilon),
            *(output.shape[1], gated, adds),
            **constants,
        )

    def product(self, inputs: Tensor) -> Tensor:
        count, inputs = len(inputs), inputs.contiguous()
        if count == 1:
            self.project_row(inputs, output := inputs.new_empty((1, self._outputs)))
            return output
        if self._matrix.order is not None:
            inputs = inputs.index_select(1, self._matrix.order)
        if count <= FEW_ROWS:
            tokens = 16 if count <= 16 else 64
            return self._in_tiles(inputs, None, tokens, triton.cdiv(count, tokens))
        return self._in_fp8(inputs) if self._rounds_inputs else self._unpacked(inputs)

    def grouped_product(self, inputs: Tensor, experts: Tensor) -> Tensor:
        count, stacked, inputs = len(inputs), self._matrix.shape[0], inputs.contiguous()
        if self._matrix.order is not None:
            inputs = inputs.gather(1, self._matrix.order[experts].long())
        every = torch.arange(triton.next_power_of_2(stacked), device=inputs.device)
        ends = torch.searchsorted(experts, every, right=True, out_int32=True)
        tokens = 16 if count <= 16 * stacked else 64
        # Each expert has at most one tile that is not full.
        return self._in_tiles(inputs, ends, tokens, min(count, count // tokens + stacked))

    def _in_tiles(self, inputs: Tensor, ends: Tensor | None, tokens: int, tiles: int) -> Tensor:
        output = inputs.new_empty((len(inputs), self._outputs))
        # A narrow matrix needs smaller tiles to have one for each multiprocessor.
        rows = 64 if self._outputs >= 8192 or ends is not None else 32
        kernels.product[tiles, triton.cdiv(self._outputs, rows)](
            *(inputs, *self._held, ends, output, len(inputs)),
            *(self._outputs, 1 if ends is None else len(ends), tokens),
            **tile(self._matrix, rows, 256 // inputs.itemsize),
        )
        return output

    def _unpacked(self, inputs: Tensor) -> Tensor:
        output = inputs.new_empty((len(inputs), self._outputs))
        constants = tile(self._matrix, _STREAMED_ROWS, 1024)
        across = triton.cdiv(self._inputs, constants["SPANS"] * constants["SPAN"])
        step = max(16, _UNPACKED // self._inputs // 16 * 16)
        *by_row, table = self._held
        for at in range(0, self._outputs, step):
            own = output[:, at : at + step]
            weights = inputs.new_empty((own.shape[1], self._inputs))
            held = (None if each is None else each[at:] for each in by_row)
            grid = triton.cdiv(len(weights), _STREAMED_ROWS), across
            kernels.unpack[grid](*held, table, weights, len(weights), **constants)
            torch.mm(inputs, weights.T, out=own)
        return output

    def _in_fp8(self, inputs: Tensor) -> Tensor:
        matrix, size = self._matrix, self._inputs
        codes = torch.empty_like(inputs, dtype=matrix.codes.dtype)
        scales = inputs.new_empty((len(inputs), 1), dtype=torch.float32)
        padded = triton.next_power_of_2(size)
        kernels.round_to_fp8[(len(inputs),)](inputs, codes, scales, size, padded, num_warps=8)
        own_scales = matrix.scales.view(1, -1)
        result = torch._scaled_mm(
            codes, matrix.codes.T, scales, own_scales, out_dtype=torch.bfloat16, use_fast_accum=True
        )
        return result.to(inputs.dtype)


def checked_kernels(matrices: Sequence[Matrix], dtype: torch.dtype) -> list[Kernels]:
    """Each route is compiled and compared with the plain product, once for each kind of matrix.

    The check of the model's logits sees only few rows, and excuses far more.
    """
    rounds_inputs: dict[object, bool] = {}
    result = []
    for matrix in matrices:
        traits = matrix.kind, matrix.shape, matrix.group, matrix.zeros is None, matrix.order is None
        if (key := (*traits, matrix.rounds_inputs)) not in rounds_inputs:
            rounds_inputs[key] = _check(matrix, dtype)
        result.append(Kernels(matrix, rounds_inputs=rounds_inputs[key]))
    return result


def _check(matrix: Matrix, dtype: torch.dtype) -> bool:
    """Says whether its inputs can be rounded to FP8."""
    device, is_stack = matrix.codes.device, len(matrix.shape) == 3
    most = 16 * matrix.shape[0] + 1 if is_stack else FEW_ROWS + 1
    random = torch.Generator().manual_seed(0)
    inputs = torch.randn((most, matrix.shape[-1]), generator=random).to(device, dtype)
    if is_stack:
        for count in (5, most):
            experts = torch.randint(matrix.shape[0], (count,), generator=random).sort().values
            arguments = inputs[:count], experts.to(device)
            actual = Kernels(matrix).grouped_product(*arguments)
            _compare(actual, matrix.grouped_product(*arguments), _TOLERANCE)
        return False
    expected = matrix.product(inputs)
    for count in (1, 5, 70, most):
        _compare(Kernels(matrix).product(inputs[:count]), expected[:count], _TOLERANCE)
    if not (matrix.rounds_inputs and has_fp8(device)):
        return False
    try:
        _compare(Kernels(matrix, rounds_inputs=True).product(inputs), expected, _FP8_TOLERANCE)
    except Exception as error:  # torch has this product only for some GPUs and shapes.
        log.warning("not multiplying %s in FP8: %s", list(matrix.shape), one_line(error)[:300])
        return False
    return True


def _compare(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    error, size = ((actual - expected).float().square().sum(), expected.float().square().sum())
    if not error <= tolerance**2 * size:
        raise ArithmeticError(f"a quantised product of {len(actual)} rows differs from torch's")
