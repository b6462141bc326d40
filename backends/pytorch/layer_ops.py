"""The operations that a fused layer is made of, in plain torch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from backends.pytorch.linear import Projection
from backends.pytorch.pool import Pool


class Norm:
    def __init__(self, norm: Any) -> None:
        self.weight: Tensor = norm.weight.data
        self.epsilon: float = norm.variance_epsilon

    def apply(self, inputs: Tensor) -> Tensor:
        return torch.rms_norm(inputs, self.weight.shape, self.weight, self.epsilon)


class LayerOps:
    """One instance serves one forward pass, whose tokens go to `cells`."""

    def __init__(self, cells: Tensor) -> None:
        self.cells = cells
        self._rotation: tuple[Tensor, Tensor] | None = None

    def project(self, hidden: Tensor, norm: Norm, projection: Projection) -> Tensor:
        return projection.apply(norm.apply(hidden))

    def project_gated(self, hidden: Tensor, norm: Norm, projection: Projection) -> Tensor:
        gate, up = self.project(hidden, norm, projection).chunk(2, -1)
        return functional.silu(gate).mul_(up)

    def add_projected(self, hidden: Tensor, inputs: Tensor, projection: Projection) -> None:
        projection.add_to(hidden, inputs)

    def rotate_and_store(
        self, qkv: Tensor, norms: list[Norm], angles: tuple[Tensor, Tensor], pool: Pool
    ) -> Tensor:
        """`qkv` is [tokens, query then key then value heads, size]. Returns the queries."""
        heads = qkv.shape[1] - 2 * pool.kv_heads
        query, rotated = qkv[:, :heads], qkv[:, : heads + pool.kv_heads]
        if norms:
            for norm, part in zip(norms, (query, rotated[:, heads:]), strict=True):
                part.copy_(norm.apply(part))
        cos, sin = self._rotation = self._rotation or _rotation(*angles)
        swapped = rotated.roll(qkv.shape[2] // 2, -1)
        rotated.mul_(cos).addcmul_(swapped, sin)
        self.store(pool, qkv[:, heads:])
        return query

    def store(self, pool: Pool, keys_and_values: Tensor) -> None:
        for part, values in pool.split(keys_and_values):
            part.write(self.cells, values)


def _rotation(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """With the sign moved into the sines, swapping a head's halves is a plain roll."""
    first, second = sin[0, :, None].chunk(2, -1)
    return cos[0, :, None], torch.cat([-first, second], -1)
