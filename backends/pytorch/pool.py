"""One layer's cached keys and values, at full width, in int8 or in FP8."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

if TYPE_CHECKING:
    from backends.spec import KVCache

# Values that share a scale. Keys have a few large channels, which a scale for the whole head
# would let drown the rest.
BLOCK = 32
# FP8 has an exponent of its own, and needs no scales. Larger numbers than this are cut down to it.
FP8, LARGEST_FP8 = torch.float8_e4m3fn, 448


class Part(NamedTuple):
    """[cells, heads, size], and for int8 the scales, [cells, heads, blocks]."""

    data: Tensor
    scales: Tensor | None = None

    def heads(self, which: slice) -> "Part":
        return Part(self.data[:, which], None if self.scales is None else self.scales[:, which])

    def write(self, cells: Tensor, values: Tensor) -> None:
        if self.data.dtype == FP8:
            values = values.clamp(-LARGEST_FP8, LARGEST_FP8)
        if self.scales is None:
            self.data[cells] = values.to(self.data.dtype)
            return
        blocks = _in_blocks(values.float())
        scales = (blocks.abs().amax(-1) / 127).to(self.scales.dtype)
        steps = blocks.div(scales[..., None]).nan_to_num_(0, 0, 0).round_().clamp_(-127, 127)
        self.data[cells] = steps.flatten(-2)[..., : values.shape[-1]].to(torch.int8)
        self.scales[cells] = scales

    def read(self, cells: Tensor, dtype: torch.dtype) -> Tensor:
        values = self.data.index_select(0, cells).to(dtype)
        if self.scales is None:
            return values
        blocks = _in_blocks(values).mul_(self.scales.index_select(0, cells)[..., None])
        return blocks.flatten(-2)[..., : values.shape[-1]]


def _in_blocks(values: Tensor) -> Tensor:
    if padding := -values.shape[-1] % BLOCK:
        values = functional.pad(values, (0, padding))
    return torch.unflatten(values, -1, (-1, BLOCK))


class Pool:
    def __init__(
        self,
        shape: tuple[int, int, int],
        dtype: torch.dtype,
        device: torch.device,
        kind: "KVCache" = "auto",
    ) -> None:
        """`shape` is that of the keys: [cells, heads, size]."""
        cells, self.kv_heads, size = shape
        dtype = {"float16": torch.float16, "fp8": FP8}.get(kind, dtype)

        def part(heads: int, *, in_int8: bool) -> Part:
            if not in_int8:
                return Part(torch.empty((cells, heads, size), dtype=dtype, device=device))
            return Part(
                torch.empty((cells, heads, size), dtype=torch.int8, device=device),
                torch.empty((cells, heads, -(-size // BLOCK)), dtype=torch.float16, device=device),
            )

        # Keys and values of one width lie side by side, so that one operation moves both.
        self.both: Part | None = None
        if kind == "mixed":
            self.keys, self.values = (part(self.kv_heads, in_int8=each) for each in (False, True))
        else:
            self.both = part(2 * self.kv_heads, in_int8=kind == "int8")
            self.keys = self.both.heads(slice(self.kv_heads))
            self.values = self.both.heads(slice(self.kv_heads, None))

    @property
    def size_bytes(self) -> int:
        return sum(each.nbytes for each in (*self.keys, *self.values) if each is not None)

    @property
    def tensors(self) -> list[Tensor]:
        """All that it stores, each with a row for every cell."""
        parts = (self.keys, self.values) if self.both is None else (self.both,)
        return [each for part in parts for each in part if each is not None]

    def split(self, keys_and_values: Tensor) -> list[tuple[Part, Tensor]]:
        """[tokens, key heads then value heads, size], paired with where it is stored."""
        if self.both is not None:
            return [(self.both, keys_and_values)]
        return list(zip((self.keys, self.values), keys_and_values.chunk(2, 1), strict=True))

    def read(self, cells: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
        if self.both is not None:
            return self.both.read(cells, dtype).chunk(2, 1)
        return self.keys.read(cells, dtype), self.values.read(cells, dtype)

    def rotate_keys(self, cells: Tensor, angles: Tensor) -> None:
        """Turn each pair of channels, i and i + half, by its angle."""
        low, high = self.keys.read(cells, torch.float32).chunk(2, -1)
        cos, sin = angles.cos().float(), angles.sin().float()
        self.keys.write(cells, torch.cat([low * cos - high * sin, high * cos + low * sin], -1))
