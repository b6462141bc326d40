"""A grouped matrix product in Triton, whose programs find their expert on the device."""

import triton
import triton.language as tl
from torch import Tensor


def constants(
    rows: int, experts: int, inputs: int, outputs: int, item_bytes: int
) -> dict[str, int]:
    return {
        "EXPERTS": experts,
        "PADDED_EXPERTS": triton.next_power_of_2(experts),
        "INPUTS": inputs,
        "OUTPUTS": outputs,
        "ROWS": 16 if rows <= 16 * experts else 64,
        "COLUMNS": 64,
        "DEPTH": 128 // item_bytes,
    }


def launch(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """`matrices` is [experts, inputs, outputs], and `ends` says where each one's rows end."""
    experts, _, size = matrices.shape
    fixed = constants(len(rows), *matrices.shape, rows.element_size())
    outputs = rows.new_empty((len(rows), size))
    # At worst, every expert that has rows leaves a block nearly empty.
    blocks = len(rows) // fixed["ROWS"] + min(experts, len(rows))
    multiply[blocks, triton.cdiv(size, fixed["COLUMNS"])](
        rows.contiguous(), matrices, ends, outputs, *matrices.stride(), **fixed
    )
    return outputs


@triton.jit
def multiply(
    inputs,
    matrices,
    ends,
    outputs,
    expert_stride,
    input_stride,
    output_stride,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    block, every = tl.program_id(0), tl.arange(0, PADDED_EXPERTS)
    stops = tl.load(ends + every, mask=every < EXPERTS, other=0)
    starts = tl.load(ends + every - 1, mask=(every > 0) & (every < EXPERTS), other=0)
    blocks = (stops - starts + ROWS - 1) // ROWS
    is_before = tl.cumsum(blocks, 0) <= block
    expert = tl.sum(is_before.to(tl.int32), 0)
    if expert < EXPERTS:
        first = tl.sum(tl.where(every == expert, starts, 0), 0)
        first += (block - tl.sum(tl.where(is_before, blocks, 0), 0)) * ROWS
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        live, in_output = rows < tl.load(ends + expert), columns < OUTPUTS
        matrix = matrices + expert.to(tl.int64) * expert_stride + columns * output_stride
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for at in range(0, INPUTS, DEPTH):
            depths = at + tl.arange(0, DEPTH)
            in_input = depths < INPUTS
            left = tl.load(inputs + rows * INPUTS + depths, mask=live & in_input, other=0.0)
            places = matrix + depths[:, None] * input_stride
            right = tl.load(places, mask=in_input[:, None] & in_output, other=0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
        result = total.to(outputs.dtype.element_ty)
        tl.store(outputs + rows * OUTPUTS + columns, result, mask=live & in_output)
