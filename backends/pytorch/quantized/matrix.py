"""The one form in which every quantised weight is held, whichever library wrote it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from backends.errors import LoadError

Kind = Literal["fp8", "int8", "int4", "table4", "mxfp4"]
# The numbers of MXFP4's codes: a sign, two bits of exponent and one of mantissa.
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)
# How many weights a product in plain torch unpacks at a time.
_UNPACKED = 1 << 22


@dataclass(frozen=True, eq=False)
class Matrix:
    """weight = (the code's number - zero) * scale, for [outputs, inputs] or a stack of such."""

    kind: Kind
    # Two codes of 4 bits share a byte, the first in its low half.
    codes: Tensor
    # [..., outputs, groups]. MXFP4's are exponents, with a bias of 127.
    scales: Tensor
    # How many neighbouring inputs share a scale. The last group may have fewer.
    group: int
    # Like `scales`, in int8. Without them, int4's zero is 8 and the others' is 0.
    zeros: Tensor | None = None
    # The 16 numbers of "table4".
    table: Tensor | None = None
    # [..., inputs]: the input that each column is for, where GPTQ has reordered them.
    order: Tensor | None = None
    # Whether its makers meant it for inputs that are rounded to FP8 too.
    rounds_inputs: bool = False

    def __post_init__(self) -> None:
        *rows, inputs = self.shape
        for each in (self.scales, self.zeros):
            if each is not None and each.shape != (*rows, -(-inputs // self.group)):
                raise LoadError(f"its scales, {list(each.shape)}, do not fit {list(self.shape)}")

    @property
    def is_packed(self) -> bool:
        return self.kind.endswith("4")

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.codes.shape[-1] * (2 if self.is_packed else 1))

    @property
    def nbytes(self) -> int:
        held = (getattr(self, field.name) for field in fields(self))
        return sum(each.nbytes for each in held if isinstance(each, Tensor))

    def __getitem__(self, index: int | slice) -> "Matrix":
        """Some rows of a matrix, or one matrix of a stack."""
        order = self.order[index] if self.order is not None and self.order.ndim > 1 else self.order
        return _combine([self], lambda parts: parts[0][index], order)

    def dense(self, dtype: torch.dtype) -> Tensor:
        weights = self._unpack().to(dtype)
        if self.order is None:
            return weights
        columns = self.order.long()[..., None, :].expand_as(weights)
        return torch.empty_like(weights).scatter_(-1, columns, weights)

    def product(self, inputs: Tensor) -> Tensor:
        """In plain torch, which any device can run and which the kernels are checked against."""
        outputs, size = self.shape
        step = max(1, _UNPACKED // size)
        blocks = (self[at : at + step].dense(inputs.dtype) for at in range(0, outputs, step))
        return torch.cat([functional.linear(inputs, block) for block in blocks], -1)

    def grouped_product(self, inputs: Tensor, experts: Tensor) -> Tensor:
        """For a stack. `experts` has each row's matrix, and is sorted."""
        runs = enumerate(torch.split(inputs, experts.bincount().tolist()))
        return torch.cat([self[expert].product(rows) for expert, rows in runs if len(rows)])

    def _unpack(self) -> Tensor:
        codes = unpack_nibbles(self.codes) if self.is_packed else self.codes
        table, scales = self.table, self.scales.float()
        if self.kind == "mxfp4":
            table, scales = scales.new_tensor(E2M1), torch.exp2(scales - 127)
        values = codes.float() if table is None else table[codes.int()]
        if padding := -values.shape[-1] % self.group:
            values = functional.pad(values, (0, padding))
        groups = torch.unflatten(values, -1, (-1, self.group))
        if self.zeros is not None:
            groups -= self.zeros[..., None]
        elif self.kind == "int4":
            groups -= 8
        return groups.mul_(scales[..., None]).flatten(-2)[..., : self.shape[-1]]


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def pack_nibbles(codes: Tensor) -> Tensor:
    codes = codes.to(torch.uint8)
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()


def can_join(matrices: Sequence[Matrix]) -> bool:
    first = matrices[0]
    return all(_is_alike(first, each) and _equal(first.order, each.order) for each in matrices)


def join(matrices: Sequence[Matrix]) -> Matrix:
    """One matrix with the outputs of them all."""
    if not can_join(matrices):
        raise LoadError("its parts are quantised in different ways")
    return matrices[0] if len(matrices) == 1 else _combine(matrices, torch.cat, matrices[0].order)


def stack(matrices: Sequence[Matrix]) -> Matrix:
    first = matrices[0]
    if not all(_is_alike(first, each) and each.shape == first.shape for each in matrices):
        raise LoadError("its experts are quantised in different ways")
    order = None
    if any(each.order is not None for each in matrices):
        usual = torch.arange(first.shape[-1], dtype=torch.int32, device=first.codes.device)
        order = torch.stack([usual if each.order is None else each.order for each in matrices])
    return _combine(matrices, torch.stack, order)


def _combine(
    matrices: Sequence[Matrix], how: Callable[[list[Tensor]], Tensor], order: Tensor | None
) -> Matrix:
    zeros = [each.zeros for each in matrices if each.zeros is not None]
    return replace(
        matrices[0],
        codes=how([each.codes for each in matrices]),
        scales=how([each.scales for each in matrices]),
        zeros=how(zeros) if zeros else None,
        order=order,
    )


def _is_alike(first: Matrix, second: Matrix) -> bool:
    traits = {
        (each.kind, each.group, each.scales.dtype, each.zeros is None, each.rounds_inputs)
        for each in (first, second)
    }
    return len(traits) == 1 and _equal(first.table, second.table)


def _equal(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else torch.equal(first, second)
