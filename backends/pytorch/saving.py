"""Copies cells of the KV pool to bytes in host memory, and back."""

import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from backends.engine.runtime import Saved
from backends.errors import BackendError
from backends.pytorch.cells import Cells
from backends.pytorch.devices import upload
from backends.pytorch.pool import Pool

# The position of the first token, and how many there are.
_HEADER = struct.Struct("<II")


class CellCopier:
    def __init__(self, pools: Sequence[Pool], device: torch.device) -> None:
        # The widest type first, so that each tensor's bytes are aligned for it.
        stored = (tensor for pool in pools for tensor in pool.tensors)
        self._tensors = sorted(stored, key=lambda tensor: -tensor.itemsize)
        self._row_bytes = [tensor[0].nbytes for tensor in self._tensors]
        self._device = device

    def size_bytes(self, count: int) -> int:
        return _HEADER.size + count * sum(self._row_bytes)

    def save(self, cells: Cells, position: int) -> Saved:
        packed = torch.empty(self.size_bytes(len(cells)), dtype=torch.uint8, device=self._device)
        places = upload(cells.copy(), np.int64, self._device)
        for tensor, rows in zip(self._tensors, self._split(packed, len(cells)), strict=True):
            torch.index_select(tensor, 0, places, out=rows)
        saved: Saved = packed.cpu().numpy()
        _HEADER.pack_into(saved.data, 0, position, len(cells))
        return saved

    def unpack(self, saved: Saved, start: int, end: int) -> list[Tensor]:
        """For each tensor of the pool, the rows of the tokens from `start` to `end`."""
        first, count = _HEADER.unpack_from(saved.data) if len(saved) >= _HEADER.size else (0, 0)
        is_whole = len(saved) == self.size_bytes(count)
        if not (is_whole and first <= start < end <= first + count):
            raise BackendError("the saved tokens do not fit this model's cache")
        packed = torch.from_numpy(np.require(saved, requirements="W")).to(self._device)
        return [rows[start - first : end - first] for rows in self._split(packed, count)]

    def write(self, places: Tensor, unpacked: list[Tensor]) -> None:
        for tensor, rows in zip(self._tensors, unpacked, strict=True):
            tensor[places] = rows

    def _split(self, packed: Tensor, count: int) -> list[Tensor]:
        parts = torch.split(packed[_HEADER.size :], [count * size for size in self._row_bytes])
        return [
            part.view(tensor.dtype).view(count, *tensor.shape[1:])
            for part, tensor in zip(parts, self._tensors, strict=True)
        ]
