"""The recurrence a token at a time, in Triton, on the matrices where they lie in the pool.

flash-linear-attention's kernels for these two rules take a copy of each state and return another,
which would move every state three times in a step.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from backends.pytorch.recurrence import Terms

_COLUMNS = 32


def constants(
    key_heads: int, key_size: int, heads: int, value_size: int, longest: int, is_delta: bool
) -> dict[str, int]:
    return {
        "HEADS": heads,
        "KEY_HEADS": key_heads,
        "KEY_SIZE": key_size,
        "VALUE_SIZE": value_size,
        "PADDED_KEY": triton.next_power_of_2(key_size),
        "COLUMNS": _COLUMNS,
        "LONGEST": longest,
        "IS_DELTA": is_delta,
    }


def launch(
    terms: Terms,
    matrices: Tensor,
    outputs: Tensor,
    runs: Sequence[Tensor],
    longest: int,
    *,
    is_delta: bool,
) -> None:
    """For the runs of at most `longest` tokens."""
    _, heads, value_size = terms.value.shape
    scan[len(runs[0]), heads, triton.cdiv(value_size, _COLUMNS)](
        *(each.contiguous() for each in terms),
        *(matrices, outputs, *runs, matrices.stride(0)),
        **constants(*terms.key.shape[1:], heads, value_size, longest, is_delta),
    )


@triton.jit(do_not_specialize_on_alignment=["firsts", "counts", "slots"])
def scan(
    queries,
    keys,
    values,
    decays,
    strengths,
    matrices,
    outputs,
    firsts,
    counts,
    slots,
    slot_stride,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    COLUMNS: tl.constexpr,
    LONGEST: tl.constexpr,
    IS_DELTA: tl.constexpr,
):
    """One program keeps some columns of one head's matrix in registers for a whole run."""
    run, head = tl.program_id(0), tl.program_id(1)
    first, count = tl.load(firsts + run), tl.load(counts + run)
    if (count > 0) & (count <= LONGEST):
        rows = tl.arange(0, PADDED_KEY)
        columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
        in_key, in_value = rows < KEY_SIZE, columns < VALUE_SIZE
        places = matrices + tl.load(slots + run).to(tl.int64) * slot_stride
        places += (head * KEY_SIZE + rows[:, None]) * VALUE_SIZE + columns
        inside = in_key[:, None] & in_value
        matrix = tl.load(places, mask=inside, other=0.0)
        for token in range(first, first + count):
            own = token * HEADS + head
            shared = (token * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_SIZE + rows
            query = tl.load(queries + shared, mask=in_key, other=0.0).to(tl.float32)
            key = tl.load(keys + shared, mask=in_key, other=0.0).to(tl.float32)
            at = own * VALUE_SIZE + columns
            value = tl.load(values + at, mask=in_value, other=0.0).to(tl.float32)
            matrix *= tl.exp(tl.load(decays + own).to(tl.float32))
            if IS_DELTA:
                value -= tl.sum(matrix * key[:, None], 0)
            matrix += key[:, None] * (value * tl.load(strengths + own).to(tl.float32))
            output = tl.sum(matrix * query[:, None], 0)
            tl.store(outputs + at, output.to(outputs.dtype.element_ty), mask=in_value)
        tl.store(places, matrix, mask=inside)
