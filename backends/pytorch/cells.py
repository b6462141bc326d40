"""Which cell of the KV pool holds each token of each slot."""

import numpy as np
from numpy.typing import NDArray

Cells = NDArray[np.int64]


class CellTable:
    """A cell holds one token's keys and values. Forks share cells, which are counted."""

    def __init__(self, capacity: int, slots: int) -> None:
        self.free = capacity
        # A stack, so that the same low cells come up again and the rest stay untouched.
        self._free_cells = np.arange(capacity)[::-1].copy()
        self._references = np.zeros(capacity, np.int32)
        self._rows = [np.empty(0, np.int64) for _ in range(slots)]
        self._lengths = [0] * slots
        # A slot's entries before this position have left its window, and mean nothing.
        self.oldest = [0] * slots

    def cells(self, slot: int) -> Cells:
        return self._rows[slot][: self._lengths[slot]]

    def allocate(self, count: int) -> Cells:
        """The caller has checked `free`, and gives every cell to a slot with `append`."""
        self.free -= count
        cells = self._free_cells[self.free : self.free + count][::-1].copy()
        self._references[cells] = 1
        return cells

    def append(self, slot: int, cells: Cells) -> None:
        start = self._lengths[slot]
        end = self._lengths[slot] = start + len(cells)
        if end > len(self._rows[slot]):
            self._rows[slot] = np.resize(self._rows[slot], 2 * end)
        self._rows[slot][start:end] = cells

    def fork(self, source: int, target: int, length: int) -> None:
        shared = self.cells(source)[:length]
        oldest = self.oldest[target] = min(self.oldest[source], length)
        self._references[shared[oldest:]] += 1
        self.append(target, shared)

    def truncate(self, slot: int, length: int) -> None:
        self._release(self.cells(slot)[max(length, self.oldest[slot]) :])
        self._lengths[slot] = min(self._lengths[slot], length)
        self.oldest[slot] = min(self.oldest[slot], length)

    def forget(self, slot: int, before: int) -> None:
        """Give up the cells before that position, which may lie beyond the slot's end."""
        if before > self.oldest[slot]:
            self._release(self.cells(slot)[self.oldest[slot] : before])
            self.oldest[slot] = before
            if (missing := before - self._lengths[slot]) > 0:
                self.append(slot, np.zeros(missing, np.int64))

    def remove(self, slot: int, start: int, count: int) -> None:
        later = self.cells(slot)[start + count :].copy()
        self._references[later] += 1
        self.truncate(slot, start)
        self.append(slot, later)

    def _release(self, cells: Cells) -> None:
        self._references[cells] -= 1
        freed = cells[self._references[cells] == 0]
        self._free_cells[self.free : self.free + len(freed)] = freed[::-1]
        self.free += len(freed)
