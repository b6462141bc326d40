"""Attention over the pool with plain torch, for any device.

Keys must be gathered from the pool before SDPA can read them, so the chunks of a step are
put into a few groups that keep both the gathering and the masked-out work small.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from backends.pytorch.attention import Layer
from backends.pytorch.cells import Cells
from backends.pytorch.pool import Pool

# Below this length, gathering a shared prefix for each reader costs less than sharing it.
_WORTH_SHARING = 128
# SDPA's fast kernels take only heads whose size is a multiple of this.
_CHANNEL_MULTIPLE = 8


@dataclass(frozen=True)
class Span:
    """A chunk's place in the packed row, and the cells of its whole sequence."""

    first: int
    count: int
    cells: Cells
    # The last position that each token sees, if for some that is not their own.
    horizons: NDArray[np.int64] | None = None

    @property
    def tokens(self) -> range:
        return range(self.first, self.first + self.count)

    def oldest(self, window: int | None) -> int:
        """The first position that any of its tokens attends to."""
        return max(0, len(self.cells) - self.count - window + 1) if window else 0


@dataclass(frozen=True)
class _Group:
    """One SDPA call: `batch` rows, each with its own keys and an equal share of `tokens`."""

    batch: int
    tokens: Tensor | slice
    cells: Tensor
    mask: Tensor | None


class SDPAMethod:
    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans = spans
        self._groups: dict[int | None, list[_Group]] = {}

    def __call__(self, layer: Layer, query: Tensor, pool: Pool) -> Tensor:
        if layer.window not in self._groups:
            self._groups[layer.window] = list(_plan(self._spans, layer.window, query))
        groups = self._groups[layer.window]
        if len(groups) == 1 and isinstance(groups[0].tokens, slice):
            return _attend(layer, query, pool, groups[0])
        result = query.new_empty(query.shape)
        for group in groups:
            result[group.tokens] = _attend(layer, query[group.tokens], pool, group)
        return result


def _attend(layer: Layer, query: Tensor, pool: Pool, group: _Group) -> Tensor:
    batch, size = group.batch, layer.head_size
    held = pool.read(group.cells, query.dtype)
    keys, values = (each.view(batch, -1, layer.kv_heads, size).transpose(1, 2) for each in held)
    if len(query) == batch:
        # With one token a row, the heads that share keys can pose as tokens, and read them once.
        folded = query.view(batch, layer.kv_heads, -1, size)
        return _softmax_attention(layer, folded, keys, values, group.mask).reshape(query.shape)
    result = _softmax_attention(layer, query.transpose(0, 1)[None], keys, values, group.mask)
    return result[0].transpose(0, 1).contiguous()


def _softmax_attention(
    layer: Layer, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
) -> Tensor:
    sharing = query.shape[1] // keys.shape[1]
    if layer.sinks is not None:
        return _with_sinks(layer, layer.sinks, query, keys, values, mask)
    if not layer.softcap:
        return scaled_dot_product_attention(
            query, keys, values, mask, scale=layer.scale, enable_gqa=sharing > 1
        )
    keys, values = (each.repeat_interleave(sharing, dim=1) for each in (keys, values))
    scores = torch.tanh(query @ keys.mT * (layer.scale / layer.softcap)) * layer.softcap
    scores = scores if mask is None else scores + mask
    return scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values


def _with_sinks(
    layer: Layer, sinks: Tensor, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
) -> Tensor:
    """The sink is one more key, which meets the queries in one more channel.

    As a column of the mask it would need a mask for each head.
    """
    size = layer.head_size
    query = pad(query, (0, _CHANNEL_MULTIPLE))
    query[..., size] = sinks.view(query.shape[1], -1) / layer.scale
    keys, values = (pad(each, (0, _CHANNEL_MULTIPLE, 0, 1)) for each in (keys, values))
    keys[..., -1, size] = 1
    mask = None if mask is None else pad(mask, (0, 1))
    return _softmax_attention(replace(layer, sinks=None), query, keys, values, mask)[..., :size]


def _plan(spans: Sequence[Span], window: int | None, like: Tensor) -> Iterator[_Group]:
    lone_tokens: dict[int, list[Span]] = {}
    for family in _families(spans, window):
        span = family[0]
        if len(family) == 1 and span.count == 1:
            # Rows are padded to the longest in their group, so lengths stay within a factor of 2.
            length = max(len(span.cells) - span.oldest(window), _WORTH_SHARING - 1)
            lone_tokens.setdefault(length.bit_length(), []).append(span)
        else:
            yield _group(family, *_united(family, window), like)
    for members in lone_tokens.values():
        yield _group(members, *_padded(members, window), like)


def _families(spans: Sequence[Span], window: int | None) -> list[list[Span]]:
    """Spans that share most of their cells, which can then be gathered once for all."""
    families: list[list[Span]] = []
    for span in spans:
        # Two sequences that have one cell in common have every earlier one in common.
        probe = len(span.cells) - (len(span.cells) - span.oldest(window)) // 4 - 1
        for family in families if probe >= _WORTH_SHARING else []:
            elder = family[0].cells
            if len(family) < 16 and probe < len(elder) and elder[probe] == span.cells[probe]:
                family.append(span)
                break
        else:
            families.append([span])
    return families


def _united(family: list[Span], window: int | None) -> tuple[Cells, NDArray[np.bool_]]:
    """One row with every cell of the family, and which of them each token sees."""
    cells = np.unique(np.concatenate([span.cells[span.oldest(window) :] for span in family]))
    visible = []
    for span in family:
        length, oldest = len(span.cells), span.oldest(window)
        # Another sequence's cells count as lying in the future.
        positions = np.full(len(cells), length, np.int32)
        positions[np.searchsorted(cells, span.cells[oldest:])] = np.arange(oldest, length)
        own = np.arange(length - span.count, length, dtype=np.int32)[:, None]
        last = own if span.horizons is None else span.horizons[:, None]
        visible.append((positions <= last) & (positions > own - (window or length)))
    return cells[None], np.concatenate(visible)[None]


def _padded(members: list[Span], window: int | None) -> tuple[Cells, NDArray[np.bool_]]:
    rows = [span.cells[span.oldest(window) :] for span in members]
    lengths = np.array([len(row) for row in rows])
    cells = np.empty((len(rows), lengths.max()), np.int64)
    for padded, row in zip(cells, rows, strict=True):
        # Padding repeats a real cell: a cell never written may hold NaN, which no mask hides.
        padded[: len(row)], padded[len(row) :] = row, row[0]
    return cells, (np.arange(cells.shape[1]) < lengths[:, None])[:, None]


def _group(spans: list[Span], cells: Cells, visible: NDArray[np.bool_], like: Tensor) -> _Group:
    indices = [token for span in spans for token in span.tokens]
    tokens: Tensor | slice = slice(indices[0], indices[-1] + 1)
    if indices[-1] + 1 - indices[0] != len(indices):
        tokens = torch.tensor(indices, device=like.device)
    mask = None
    if not visible.all():
        # `is_causal` would align wrongly after a cached prefix. Every layer reuses this mask.
        hidden = torch.from_numpy(~visible[:, None]).to(like.device)
        mask = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
    return _Group(len(cells), tokens, torch.from_numpy(cells.ravel()).to(like.device), mask)
