"""The recurrent state of every slot, for all the layers that have one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

_ALIGNMENT = 16


@dataclass(frozen=True)
class StateShape:
    # [taps - 1, channels]: the last inputs of a convolution.
    inputs: tuple[int, int]
    # [heads, key size, value size]. A layer that only convolves has none.
    matrices: tuple[int, int, int] = (0, 0, 0)


class State(NamedTuple):
    """One layer's, with a row for each slot."""

    inputs: Tensor
    matrices: Tensor


class StatePool:
    """A slot's whole state is one row of bytes, so that one operation copies or clears it."""

    def __init__(
        self,
        shapes: Mapping[nn.Module, StateShape],
        slots: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        starts = list(accumulate((_aligned(*part) for part in _parts(shapes, dtype)), initial=0))
        # One more row, for a graph's padding.
        self.rows = torch.empty((slots + 1, starts[-1]), dtype=torch.uint8, device=device)
        self.rows[slots] = 0
        views = [
            self.rows[:, start:].view(kind)[:, : math.prod(shape)].view(slots + 1, *shape)
            for start, (shape, kind) in zip(starts, _parts(shapes, dtype), strict=False)
        ]
        self.states = {
            module: State(*views[2 * at : 2 * at + 2]) for at, module in enumerate(shapes)
        }
        # The tokens that each slot's state has read.
        self.lengths = [0] * slots


def state_bytes(shapes: Mapping[nn.Module, StateShape], dtype: torch.dtype) -> int:
    return sum(_aligned(*part) for part in _parts(shapes, dtype))


def _parts(
    shapes: Mapping[nn.Module, StateShape], dtype: torch.dtype
) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """Matrices add up over the whole text, which 16 bits are too few for."""
    pairs = (((each.inputs, dtype), (each.matrices, torch.float32)) for each in shapes.values())
    return [part for pair in pairs for part in pair]


def _aligned(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
