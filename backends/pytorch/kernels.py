"""Triton attention that reads keys and values straight from the pool.

One program takes a block of consecutive tokens of one sequence, with all the query heads
that share one key head, so each key is loaded once per block. Decoding is the case of one
token a block. When there are too few blocks to fill the GPU, each sequence is also split
along its keys, and a second kernel merges the parts.
"""

import triton
import triton.language as tl


# The index arrays are slices of one buffer, whose shifting alignment must not recompile this.
@triton.jit(do_not_specialize_on_alignment=["slots", "positions", "horizons", "blocks"])
def attend(
    query,
    key_data,
    value_data,
    key_scales,
    value_scales,
    sinks,
    table,
    slots,
    positions,
    horizons,
    blocks,
    output,
    log_totals,
    scale,
    token_stride,
    head_stride,
    table_stride,
    KV_HEADS: tl.constexpr,
    CELL_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    block, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first = tl.load(blocks + 2 * block).to(tl.int32)
    count = tl.load(blocks + 2 * block + 1).to(tl.int32)
    start = tl.load(positions + first).to(tl.int32)
    cells_of_slot = table + tl.load(slots + first).to(tl.int64) * table_stride

    rows, columns = tl.arange(0, ROWS), tl.arange(0, PADDED_SIZE)
    offsets, heads = rows // GROUP, kv_head * GROUP + rows % GROUP
    live, in_head = offsets < count, columns < SIZE
    query_rows = query + (first + offsets) * token_stride + heads * head_stride
    queries = tl.load(query_rows[:, None] + columns, mask=live[:, None] & in_head, other=0.0)

    # The last position that each row sees. Within an image, that can be a later one.
    last, length = start + offsets, start + count
    if horizons is not None:
        last = tl.load(horizons + first + offsets, mask=live, other=0).to(tl.int32)
        length = tl.max(last, 0) + 1

    oldest = start * 0
    if WINDOW > 0:
        oldest = tl.maximum(start - WINDOW + 1, 0)
    share = tl.cdiv(length - oldest, SPLITS * KEYS) * KEYS
    begin = oldest + split * share
    end = tl.minimum(begin + share, length)

    # A finite floor keeps a row that sees no key in some stretch free of inf - inf.
    best = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        # A sink is a key with no value, and the first split counts it.
        best = tl.where(split == 0, tl.load(sinks + heads), best)
        total = tl.where(split == 0, 1.0, total)
    mixed = tl.zeros([ROWS, PADDED_SIZE], tl.float32)
    for at in range(begin, end, KEYS):
        places = at + tl.arange(0, KEYS)
        present = places < end
        cells = tl.load(cells_of_slot + places, mask=present, other=0).to(tl.int64)
        held = cells * CELL_HEADS + kv_head
        keys = _read(key_data, key_scales, held, present, KEYS, SIZE, PADDED_SIZE, BLOCK)
        values = _read(value_data, value_scales, held, present, KEYS, SIZE, PADDED_SIZE, BLOCK)
        keys, values = keys.to(queries.dtype), values.to(queries.dtype)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if SOFTCAP > 0:
            # tanh(x) = 2 sigmoid(2x) - 1
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
        visible = present[None, :] & (places <= last[:, None])
        if WINDOW > 0:
            visible = visible & (places > (start + offsets)[:, None] - WINDOW)
        scores = tl.where(visible, scores, float("-inf"))

        new_best = tl.maximum(best, tl.max(scores, 1))
        weights = tl.exp(scores - new_best[:, None])
        fade = tl.exp(best - new_best)
        total = total * fade + tl.sum(weights, 1)
        addition = tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        mixed = mixed * fade[:, None] + addition
        best = new_best

    total = tl.maximum(total, 1e-30)
    # Split results are numbered by block, which holds one token; whole ones, by token.
    result_rows = (first + offsets) * KV_HEADS * GROUP + heads
    if SPLITS > 1:
        result_rows = (block * KV_HEADS * GROUP + heads) * SPLITS + split
        tl.store(log_totals + result_rows, best + tl.log(total), mask=live)
    result = (mixed / total[:, None]).to(output.dtype.element_ty)
    tl.store(output + result_rows[:, None] * SIZE + columns, result, mask=live[:, None] & in_head)


@triton.jit
def _read(
    data,
    scales,
    rows,
    present,
    KEYS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Rows of the pool. With `scales`, they are int8 and each BLOCK of a row has its own."""
    columns = tl.arange(0, PADDED_SIZE)
    wanted = present[:, None] & (columns < SIZE)
    result = tl.load(data + rows[:, None] * SIZE + columns, mask=wanted, other=0.0)
    if scales is not None:
        blocks = tl.arange(0, PADDED_SIZE // BLOCK)
        at = scales + rows[:, None] * tl.cdiv(SIZE, BLOCK) + blocks
        scale = tl.load(at, mask=present[:, None] & (blocks * BLOCK < SIZE), other=0.0)
        steps = tl.reshape(result.to(tl.float32), (KEYS, PADDED_SIZE // BLOCK, BLOCK))
        result = tl.reshape(steps * scale.to(tl.float32)[:, :, None], (KEYS, PADDED_SIZE))
    return result


@triton.jit(do_not_specialize_on_alignment=["blocks"])
def merge(
    parts,
    log_totals,
    blocks,
    output,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
):
    block, head = tl.program_id(0), tl.program_id(1)
    columns = tl.arange(0, PADDED_SIZE)
    rows = (block * HEADS + head) * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_totals + rows)
    shares = tl.exp(logs - tl.max(logs, 0))
    mixed = tl.load(parts + rows[:, None] * SIZE + columns, mask=columns[None, :] < SIZE, other=0.0)
    result = tl.sum(mixed * shares[:, None], 0) / tl.sum(shares, 0)
    target = output + (tl.load(blocks + 2 * block) * HEADS + head) * SIZE + columns
    tl.store(target, result.to(output.dtype.element_ty), mask=columns < SIZE)
