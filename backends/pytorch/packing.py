"""A step's inputs, as a table with a column for each token."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backends.engine.runtime import Chunk
from backends.pytorch.attention import Call, Method
from backends.pytorch.cache import Cache
from backends.pytorch.devices import upload
from backends.pytorch.recurrence import Recurrence, Run
from backends.pytorch.sdpa import SDPAMethod, Span

Columns = NDArray[np.int64]

# Its rows. An index is a token's place in its slot, which after an image is not its position.
# An offset is its place in its chunk. From CELLS on, each group of layers has a row.
TOKENS, POSITIONS, INDICES, SLOTS, OFFSETS, COUNTS, CELLS = range(7)
# As the `grid` of a tile that is not causal: it still is, in layers that have no window.
ONLY_IN_WINDOWS = "only in windows"


def pack(chunks: Sequence[Chunk], cache: Cache) -> Columns:
    """It gives the tokens their cells, for which the cache has made room."""
    counts = [len(chunk.tokens) for chunk in chunks]
    firsts = list(accumulate(counts, initial=0))
    facts = [[chunk.start, chunk.slot, chunk.lag] for chunk in chunks]
    starts, slots, lags = np.repeat(facts, counts, 0).T
    offsets = np.arange(firsts[-1]) - np.repeat(firsts[:-1], counts)
    columns = np.empty((CELLS + len(cache.groups), firsts[-1]), np.int64)
    # An image's tokens are negative.
    columns[TOKENS] = np.maximum([token for chunk in chunks for token in chunk.tokens], 0)
    columns[POSITIONS], columns[INDICES] = starts + offsets - lags, starts + offsets
    columns[SLOTS], columns[OFFSETS], columns[COUNTS] = slots, offsets, np.repeat(counts, counts)
    columns[CELLS:] = cache.extend(chunks)
    return columns


def padding(cache: Cache) -> list[int]:
    """A column that touches no real slot or cell."""
    column = [0] * CELLS + [group.capacity for group in cache.groups]
    column[SLOTS] = cache.slots
    return column


class Layout:
    """What the layers need to know of one pass.

    With no `chunks`, each token stands by itself and nothing is read from the host, so that the
    pass can be captured in a graph.
    """

    def __init__(self, cache: Cache, inputs: Tensor, chunks: Sequence[Chunk] = ()) -> None:
        self._cache, self._inputs, self._device = cache, inputs, inputs.device
        firsts = accumulate((len(chunk.tokens) for chunk in chunks), initial=0)
        self._runs = [Run(at, len(c.tokens), c.slot) for at, c in zip(firsts, chunks, strict=False)]
        self._horizons = _horizons(chunks)
        tiles = (placed.tile for chunk in chunks for placed in chunk.tiles)
        self._only_in_windows = any(tile.grid == ONLY_IN_WINDOWS for tile in tiles)
        self._has_kernels = cache.groups[0].table is not None

    def calls(self) -> list[Call]:
        methods = self._triton_methods if self._has_kernels else self._sdpa_methods
        windowed = methods(self._horizons)
        whole = methods(None) if self._only_in_windows else windowed
        cells = list(self._inputs[CELLS:])
        return [
            Call(layer, pool, (windowed if layer.window else whole)[n], cells[n])
            for layer, pool, n in self._cache.layers
        ]

    def recurrence(self) -> Recurrence | None:
        if not (pool := self._cache.states):
            return None
        inputs, runs = self._inputs, self._runs
        if runs:
            firsts, counts, slots = upload(np.array(runs).T.copy(), np.int64, self._device)
        else:
            firsts = torch.arange(inputs.shape[1], device=self._device)
            counts = inputs[COUNTS] * (inputs[OFFSETS] == 0)
            slots = inputs[SLOTS].masked_fill(counts == 0, self._cache.slots)
        fields = firsts, counts, slots, inputs[OFFSETS]
        return Recurrence(pool.states, *fields, runs, self._has_kernels)

    def _sdpa_methods(self, last: NDArray[np.int64] | None) -> list[Method]:
        def span(run: Run, cells: NDArray[np.int64]) -> Span:
            own = slice(run.first, run.first + run.count)
            horizons = None if last is None else last[own]
            return Span(run.first, run.count, cells, horizons)

        return [
            SDPAMethod([span(run, group.cells.cells(run.slot)) for run in self._runs])
            for group in self._cache.groups
        ]

    def _triton_methods(self, last: NDArray[np.int64] | None) -> list[Method]:
        from backends.pytorch.triton_method import TritonMethod, block_tokens, lay_out

        inputs, device = self._inputs, self._device
        size = block_tokens([layer for layer, _, _ in self._cache.layers])
        if counts := [run.count for run in self._runs]:
            decode, prefill = (upload(each, np.int64, device) for each in lay_out(counts, size))
        else:
            firsts = torch.arange(inputs.shape[1], device=device)
            decode, prefill = torch.stack([firsts, torch.ones_like(firsts)], 1).view(-1), firsts[:0]
        horizons = None if last is None else upload(last, np.int64, device)
        places, methods = (inputs[SLOTS], inputs[INDICES]), list[Method]()
        for group, cells in zip(self._cache.groups, inputs[CELLS:], strict=True):
            assert group.table is not None
            group.table[places] = cells.int()
            methods.append(TritonMethod(group.table, *places, decode, prefill, size, horizons))
        return methods


def _horizons(chunks: Sequence[Chunk]) -> NDArray[np.int64] | None:
    """The last index that each token sees. None if each sees no further than itself."""
    if all(placed.tile.is_causal for chunk in chunks for placed in chunk.tiles):
        return None
    rows = [np.arange(chunk.start, chunk.start + len(chunk.tokens)) for chunk in chunks]
    for chunk, row in zip(chunks, rows, strict=True):
        for placed in chunk.tiles:
            if not placed.tile.is_causal:
                first = placed.start - chunk.start
                row[first : first + placed.tile.tokens] = placed.start + placed.tile.tokens - 1
    return np.concatenate(rows)
