"""libllama finds a cached token by its position, which with M-RoPE is not its index.

There all the tokens of a tile have one position, and the text goes on from as many later as the
tile has rows or columns. So a tile can only be kept, cut or saved as a whole.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from backends.engine.runtime import Chunk, Saved


class _Tile(NamedTuple):
    start: int
    end: int
    positions: int


class Positions:
    """With no tile noted, a position is an index."""

    def __init__(self) -> None:
        self._slots: dict[int, list[_Tile]] = defaultdict(list)

    def note(self, chunk: Chunk) -> None:
        self._slots[chunk.slot] += [
            _Tile(each.start, each.start + each.tile.tokens, each.tile.positions)
            for each in chunk.tiles
            if each.start >= chunk.start
        ]

    def of(self, slot: int, index: int) -> int:
        """Inside a tile it is the tile's own, so a range has the tiles that end in it."""
        lag = 0
        for start, end, positions in self._slots[slot]:
            if index < end:
                return min(index, start) - lag
            lag += end - start - positions
        return index - lag

    def length(self, slot: int, last_position: int) -> int:
        """Of a slot whose last cell has that position."""
        length = last_position + 1
        for start, end, positions in self._slots[slot]:
            if length > start:
                length = max(length, start + positions) + end - start - positions
        return length

    def copy(self, source: int, target: int, length: int) -> None:
        self._slots[target] = [tile for tile in self._slots[source] if tile.start < length]

    def saved_with(self, slot: int, start: int, end: int, cells: Saved) -> Saved:
        tiles = [tile for tile in self._slots[slot] if start < tile.end <= end]
        header = np.array([(len(tiles), 0, 0), *tiles], np.int32)
        return np.concatenate([header.ravel().view(np.uint8), cells])

    def restore(self, slot: int, start: int, end: int, saved: Saved) -> None:
        tiles = (_Tile(*row) for row in _header(saved)[1:].tolist())
        self._slots[slot] += [tile for tile in tiles if start < tile.end <= end]


def cells_of(saved: Saved) -> Saved:
    """Of what `saved_with` gave."""
    return saved[_header(saved).nbytes :]


def _header(saved: Saved) -> np.ndarray:
    [count] = np.frombuffer(saved, np.int32, 1)
    return np.frombuffer(saved, np.int32, 3 * (count + 1)).reshape(-1, 3)
