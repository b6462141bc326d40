"""A fused layer's operations as Triton kernels."""

import triton  # type: ignore[import-untyped]
from torch import Tensor

from backends.pytorch import layer_kernels
from backends.pytorch.layer_ops import LayerOps, Norm
from backends.pytorch.linear import Projection
from backends.pytorch.pool import BLOCK, Pool
from backends.pytorch.quantized.products import Kernels

_GATE_COLUMNS = 1024
_BLOCK_HEADS = 8


def row_tile(inputs: int) -> dict[str, int]:
    """The part of a weight that a program reads at a time: of those tried on an H100, the best."""
    return {"ROWS": 2, "COLUMNS": min(2048, triton.next_power_of_2(inputs)), "num_warps": 8}


class TritonOps(LayerOps):
    def project(self, hidden: Tensor, norm: Norm, projection: Projection) -> Tensor:
        if _is_row_product(hidden, projection):
            return _project_row(hidden, projection, norm)
        normed, size = hidden.new_empty(hidden.shape), hidden.shape[1]
        layer_kernels.rms_norm[(len(hidden),)](
            *(hidden.contiguous(), norm.weight, normed, norm.epsilon),
            *(size, triton.next_power_of_2(size)),
            num_warps=8,
        )
        return projection.apply(normed)

    def project_gated(self, hidden: Tensor, norm: Norm, projection: Projection) -> Tensor:
        if _is_row_product(hidden, projection):
            return _project_row(hidden, projection, norm, gated=True)
        both = self.project(hidden, norm, projection)
        size = both.shape[1] // 2
        result = both.new_empty((len(both), size))
        grid = (len(both), triton.cdiv(size, _GATE_COLUMNS))
        layer_kernels.gate[grid](both, result, size, _GATE_COLUMNS)
        return result

    def add_projected(self, hidden: Tensor, inputs: Tensor, projection: Projection) -> None:
        if _is_row_product(inputs, projection):
            _project_row(inputs, projection, residual=hidden)
        else:
            super().add_projected(hidden, inputs, projection)

    def rotate_and_store(
        self, qkv: Tensor, norms: list[Norm], angles: tuple[Tensor, Tensor], pool: Pool
    ) -> Tensor:
        tokens, all_heads, size = qkv.shape
        heads, weights = all_heads - 2 * pool.kv_heads, [norm.weight for norm in norms]
        plain = pool.both.data if pool.both and pool.both.scales is None else None
        layer_kernels.rotate_and_store[tokens, triton.cdiv(all_heads, _BLOCK_HEADS)](
            qkv,
            *(each.contiguous() for each in angles),
            *(weights if norms else (None, None)),
            *(plain, self.cells, norms[0].epsilon if norms else 0.0),
            *(heads, pool.kv_heads, size, triton.next_power_of_2(size // 2), _BLOCK_HEADS),
        )
        if plain is None:
            self.store(pool, qkv[:, heads:])
        return qkv[:, :heads]

    def store(self, pool: Pool, keys_and_values: Tensor) -> None:
        for part, values in pool.split(keys_and_values):
            if part.scales is None:
                part.write(self.cells, values)
                continue
            tokens, heads, size = values.shape
            layer_kernels.store_int8[tokens, heads](
                *(values, part.data, part.scales, self.cells, *values.stride()),
                *(heads, size, triton.next_power_of_2(part.scales.shape[2]), BLOCK),
            )


def _is_row_product(inputs: Tensor, projection: Projection) -> bool:
    """From two rows on, cuBLAS is faster."""
    if isinstance(projection.weight, Tensor):
        return len(inputs) == 1 and not projection.weight.is_mkldnn
    return len(inputs) == 1 and isinstance(projection.weight.method, Kernels)


def _project_row(
    row: Tensor,
    projection: Projection,
    norm: Norm | None = None,
    *,
    gated: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    outputs, inputs = projection.weight.shape
    outputs //= 2 if gated else 1
    result = row.new_empty((1, outputs)) if residual is None else residual
    if not isinstance(projection.weight, Tensor):
        norming = (norm.weight, norm.epsilon) if norm else (None, 0.0)
        kernels, adds = projection.weight.method, residual is not None
        kernels.project_row(row, result, projection.bias, *norming, gated=gated, adds=adds)
        return result
    tile = row_tile(inputs)
    layer_kernels.project_row[(triton.cdiv(outputs, tile["ROWS"]),)](
        *(row, projection.weight, projection.bias, norm.weight if norm else None, result),
        *(norm.epsilon if norm else 0.0, inputs, outputs, gated, residual is not None),
        **tile,
    )
    return result
