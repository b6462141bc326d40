"""Lays a step out for the Triton kernels, and launches them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from backends.pytorch import kernels
from backends.pytorch.attention import Layer
from backends.pytorch.pool import BLOCK, Pool

_PREFILL_ROWS = 64
# About twice the multiprocessors of a large GPU.
_ENOUGH_PROGRAMS = 256


def _power_of_two(at_least: int) -> int:
    """`tl.dot` takes nothing smaller than 16."""
    return max(16, 1 << (at_least - 1).bit_length())


def block_tokens(layers: Sequence[Layer]) -> int:
    """How many tokens go in a prefill block, so that one layout serves every layer."""
    groups = (layer.heads // layer.kv_heads for layer in layers)
    return max(1, _PREFILL_ROWS // max(groups, default=1))


def lay_out(counts: Sequence[int], tokens: int) -> tuple[list[int], list[int]]:
    """The (first token, count) pairs, flattened, of the decode blocks and the prefill blocks."""
    decode: list[int] = []
    prefill: list[int] = []
    first = 0
    for count in counts:
        for offset in range(0, count, tokens):
            (decode if count == 1 else prefill).extend(
                (first + offset, min(tokens, count - offset))
            )
        first += count
    return decode, prefill


def splits_for(blocks: int, layer: Layer) -> int:
    """Depends on no length, so that a CUDA graph stays right as its sequences grow."""
    programs = blocks * layer.kv_heads
    return next((n for n in (1, 4) if programs * n >= _ENOUGH_PROGRAMS), 16)


def constants(layer: Layer, item_bytes: int, tokens: int, splits: int) -> dict[str, Any]:
    group, padded = layer.heads // layer.kv_heads, _power_of_two(layer.head_size)
    return {
        "KV_HEADS": layer.kv_heads,
        "BLOCK": min(BLOCK, padded),
        "GROUP": group,
        "SIZE": layer.head_size,
        "WINDOW": layer.window or 0,
        "SOFTCAP": float(layer.softcap or 0),
        "PADDED_SIZE": padded,
        "ROWS": _power_of_two(tokens * group),
        # 16 KB of keys at a time keeps a program within every GPU's shared memory.
        "KEYS": min(64, max(16, 16384 // (padded * item_bytes))),
        "SPLITS": splits,
    }


@dataclass(frozen=True)
class TritonMethod:
    # [slots, context]: the cell of each position.
    table: Tensor
    # One entry per token.
    slots: Tensor
    positions: Tensor
    decode_blocks: Tensor
    prefill_blocks: Tensor
    block_tokens: int
    # For each token, the last position that it sees, if for some that is not their own.
    horizons: Tensor | None = None

    def __call__(self, layer: Layer, query: Tensor, pool: Pool) -> Tensor:
        query = query if query.stride(2) == 1 else query.contiguous()
        result = query.new_empty(query.shape)
        if len(self.prefill_blocks):
            self._launch(layer, query, pool, self.prefill_blocks, result, self.block_tokens, 1)
        if blocks := len(self.decode_blocks) // 2:
            self._launch(
                layer, query, pool, self.decode_blocks, result, 1, splits_for(blocks, layer)
            )
        return result

    def _launch(
        self,
        layer: Layer,
        query: Tensor,
        pool: Pool,
        blocks: Tensor,
        result: Tensor,
        tokens: int,
        splits: int,
    ) -> None:
        count, fixed = len(blocks) // 2, constants(layer, query.element_size(), tokens, splits)
        parts = logs = result
        if splits > 1:
            logs = query.new_empty((count, layer.heads, splits), dtype=torch.float32)
            parts = logs.new_empty((*logs.shape, layer.head_size))
        kernels.attend[count, layer.kv_heads, splits](
            *(query, pool.keys.data, pool.values.data, pool.keys.scales, pool.values.scales),
            *(layer.sinks, self.table, self.slots, self.positions, self.horizons),
            *(blocks, parts, logs),
            *(layer.scale, query.stride(0), query.stride(1), self.table.stride(0)),
            CELL_HEADS=pool.keys.data.stride(0) // layer.head_size,
            **fixed,
            num_stages=2,
        )
        if splits > 1:
            shape = (layer.heads, layer.head_size, fixed["PADDED_SIZE"], splits)
            kernels.merge[count, layer.heads](parts, logs, blocks, result, *shape)
