"""All that the slots hold: keys and values, sliding windows, and recurrent states."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from backends.engine.runtime import CacheFullError, Chunk, Saved
from backends.errors import BackendError
from backends.pytorch.attention import Layer
from backends.pytorch.cells import Cells, CellTable
from backends.pytorch.devices import upload
from backends.pytorch.limits import WINDOW_SLACK, Limits, slot_count
from backends.pytorch.mixers import state_shapes
from backends.pytorch.pool import Pool
from backends.pytorch.saving import CellCopier
from backends.pytorch.states import StatePool, state_bytes

if TYPE_CHECKING:
    from backends.spec import KVCache


def bytes_per_token(layers: Sequence[Layer], dtype: torch.dtype, kind: "KVCache" = "auto") -> int:
    shapes = [(1, layer.kv_heads, layer.head_size) for layer in layers]
    return sum(Pool(shape, dtype, torch.device("cpu"), kind).size_bytes for shape in shapes)


def widest_window(layers: Sequence[Layer]) -> int:
    return max((layer.window or 0 for layer in layers), default=0)


class Group:
    """Attention layers that keep the same tokens, and so put each in the same cell."""

    def __init__(self, capacity: int, slots: int, pools: list[Pool], device: torch.device) -> None:
        self.capacity, self.pools = capacity, pools
        self.cells = CellTable(capacity, slots)
        self.copier = CellCopier(pools, device)
        # The kernels' copy of `cells`, on the device.
        self.table: Tensor | None = None
        self._device = device

    def fork(self, source: int, target: int, length: int) -> None:
        self.cells.fork(source, target, length)
        if self.table is not None:
            self.table[target, :length] = self.table[source, :length]

    def save(self, slot: int, start: int, end: int) -> Saved:
        return self.copier.save(self.cells.cells(slot)[start:end], start)

    def restore(self, slot: int, start: int, end: int, saved: Saved) -> None:
        if end - start > self.cells.free:
            raise CacheFullError
        rows = self.copier.unpack(saved, start, end)
        self.cells.append(slot, self.cells.allocate(end - start))
        self.copier.write(self.publish(slot, start), rows)

    def publish(self, slot: int, start: int) -> Tensor:
        """The slot's cells from `start` on, which the kernels now know of too."""
        places = upload(self.cells.cells(slot)[start:].copy(), np.int64, self._device)
        if self.table is not None:
            self.table[slot, start : start + len(places)] = places
        return places


class Cache:
    """A checkpoint is a slot's state followed by its window."""

    def __init__(self, model: Any, layers: Sequence[Layer], limits: Limits) -> None:
        shapes, dtype, device = state_shapes(model), model.dtype, model.device
        self.slots = slot_count(limits.max_running, state_bytes(shapes, dtype))
        self.states = StatePool(shapes, self.slots, dtype, device) if shapes else None
        self._window = widest_window(layers) if limits.window_tokens else 0
        sizes = [limits.cache_tokens] + [limits.window_tokens or 0] * bool(self._window)
        pools: list[list[Pool]] = [[] for _ in sizes]
        # Each attention layer, with its pool and the number of its group.
        self.layers: list[tuple[Layer, Pool, int]] = []
        for layer in layers:
            number = int(bool(self._window and layer.window))
            # One more cell than the table knows of, for a graph's padding to write to.
            shape = (sizes[number] + 1, layer.kv_heads, layer.head_size)
            pools[number].append(Pool(shape, dtype, device, limits.kv_cache))
            self.layers.append((layer, pools[number][-1], number))
        self.groups = [
            Group(n, self.slots, own, device) for n, own in zip(sizes, pools, strict=True)
        ]
        self._whole, self._windows = self.groups[0], self.groups[1] if self._window else None
        self._last_slots: list[int] = []

    def make_room(self, chunks: Sequence[Chunk]) -> None:
        """For a pass, or raise CacheFullError. The last pass can no longer be truncated away."""
        if windows := self._windows:
            slots = [chunk.slot for chunk in chunks]
            for slot in {*self._last_slots, *slots}:
                windows.cells.forget(slot, self._length(slot) - self._window - WINDOW_SLACK)
            self._last_slots = slots
        count = sum(len(chunk.tokens) for chunk in chunks)
        if any(count > group.cells.free for group in self.groups):
            raise CacheFullError

    def extend(self, chunks: Sequence[Chunk]) -> list[Cells]:
        """Each group's cells for the chunks' tokens."""
        count = sum(len(chunk.tokens) for chunk in chunks)
        allocated, first = [group.cells.allocate(count) for group in self.groups], 0
        for chunk in chunks:
            for group, cells in zip(self.groups, allocated, strict=True):
                group.cells.append(chunk.slot, cells[first : first + len(chunk.tokens)])
            first += len(chunk.tokens)
            if self.states:
                self.states.lengths[chunk.slot] = self._length(chunk.slot)
                if chunk.start == 0:
                    self.states.rows[chunk.slot] = 0
        return allocated

    def fork(self, source: int, target: int, length: int) -> None:
        for group in self.groups:
            group.fork(source, target, length)
        if self.states:
            self.states.rows[target] = self.states.rows[source]
            self.states.lengths[target] = self.states.lengths[source]

    def truncate(self, slot: int, length: int) -> None:
        for group in self.groups:
            group.cells.truncate(slot, length)
        if self.states and length == 0:
            self.states.lengths[slot] = 0

    def can_resume(self, slot: int, length: int) -> bool:
        if self.states and length != self.states.lengths[slot]:
            return False
        if self._windows and self._windows.cells.oldest[slot] > self._window_start(length):
            return False
        return length <= self._length(slot)

    def shift(self, slot: int, start: int, count: int, frequencies: Tensor) -> None:
        self._whole.cells.remove(slot, start, count)
        moved = self._whole.publish(slot, start)
        for pool in self._whole.pools:
            pool.rotate_keys(moved, -count * frequencies.float())

    def save_tokens(self, slot: int, start: int, end: int) -> Saved:
        return self._whole.save(slot, start, end)

    def restore_tokens(self, slot: int, start: int, end: int, saved: Saved) -> None:
        self._whole.restore(slot, start, end, saved)
        if self._windows:
            self._windows.cells.forget(slot, end)

    def checkpoint(self, slot: int) -> Saved:
        parts, length = list[Saved](), self._length(slot)
        if self.states:
            parts.append(self.states.rows[slot].to("cpu", copy=True).numpy())
        if self._windows:
            parts.append(self._windows.save(slot, self._window_start(length), length))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def resume(self, source: int, target: int, length: int, checkpoint: Saved) -> None:
        """After an error, the caller empties `target`."""
        windows, start = self._windows, self._window_start(length)
        cut = self.states.rows.shape[1] if self.states else 0
        if len(checkpoint) != cut + (windows.copier.size_bytes(length - start) if windows else 0):
            raise BackendError("the checkpoint does not fit this model's cache")
        if source != target:
            self._whole.fork(source, target, length)
        self._whole.cells.truncate(target, length)
        if windows:
            windows.cells.truncate(target, 0)
            windows.cells.forget(target, start)
            windows.restore(target, start, length, checkpoint[cut:])
        if self.states:
            state = np.require(checkpoint[:cut], requirements="W")
            self.states.rows[target].copy_(torch.from_numpy(state))
            self.states.lengths[target] = length

    def _length(self, slot: int) -> int:
        return len(self._whole.cells.cells(slot))

    def _window_start(self, length: int) -> int:
        return max(0, length - self._window)
