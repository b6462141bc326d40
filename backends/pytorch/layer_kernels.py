"""Triton kernels for the work around attention in a fused layer.

Between two kernels a GPU's memory idles for microseconds, which one stream cannot hide. So
each of these does the work of several torch operations.
"""

import triton
import triton.language as tl


@triton.jit
def project_row(
    row,
    weight,
    bias,
    norm,
    output,
    epsilon,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ADDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """RMS norm, a matrix-vector product, then a gate or a residual sum. `bias` and `norm` may be
    None. A gated weight has the gate's rows, then as many that they multiply."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = rows < OUTPUTS
    squares = tl.zeros([COLUMNS], tl.float32)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    gated_sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for at in range(0, INPUTS, COLUMNS):
        columns = at + tl.arange(0, COLUMNS)
        present = columns < INPUTS
        values = tl.load(row + columns, mask=present, other=0.0).to(tl.float32)
        if norm is not None:
            squares += values * values
            values *= tl.load(norm + columns, mask=present, other=0.0)
        tile, wanted = weight + rows[:, None] * INPUTS + columns, live[:, None] & present
        sums += values * tl.load(tile, mask=wanted, other=0.0)
        if GATED:
            gated_sums += values * tl.load(tile + OUTPUTS * INPUTS, mask=wanted, other=0.0)

    # The norm's divisor is the same for the whole row, so it can wait until here.
    scale = 1.0
    if norm is not None:
        scale = tl.rsqrt(tl.sum(squares, 0) / INPUTS + epsilon)
    result = tl.sum(sums, 1) * scale
    if bias is not None:
        result += tl.load(bias + rows, mask=live, other=0.0)
    if GATED:
        gated = tl.sum(gated_sums, 1) * scale
        if bias is not None:
            gated += tl.load(bias + OUTPUTS + rows, mask=live, other=0.0)
        result *= tl.sigmoid(result) * gated
    if ADDS:
        result += tl.load(output + rows, mask=live, other=0.0)
    tl.store(output + rows, result.to(output.dtype.element_ty), mask=live)


@triton.jit
def rms_norm(inputs, weight, output, epsilon, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr):
    columns = tl.arange(0, PADDED_SIZE)
    at, present = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    values = tl.load(inputs + at, mask=present, other=0.0).to(tl.float32)
    weights = tl.load(weight + columns, mask=present, other=0.0)
    result = values * tl.rsqrt(tl.sum(values * values, 0) / SIZE + epsilon) * weights
    tl.store(output + at, result.to(output.dtype.element_ty), mask=present)


@triton.jit
def gate(gate_and_up, output, SIZE: tl.constexpr, COLUMNS: tl.constexpr):
    """silu(first half) * second half, for each token."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    present = columns < SIZE
    at = gate_and_up + token * 2 * SIZE + columns
    gates = tl.load(at, mask=present, other=0.0).to(tl.float32)
    result = gates * tl.sigmoid(gates) * tl.load(at + SIZE, mask=present, other=0.0)
    tl.store(output + token * SIZE + columns, result.to(output.dtype.element_ty), mask=present)


@triton.jit(do_not_specialize_on_alignment=["cells"])
def rotate_and_store(
    qkv,
    cos,
    sin,
    query_norm,
    key_norm,
    pool,
    cells,
    epsilon,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
):
    """Norms (unless None) and rotates queries in place, and keys on their way into the pool.

    With None for the pool, the keys stay in place too.
    """
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    columns = tl.arange(0, PADDED_HALF)[None, :]
    in_half = columns < SIZE // 2
    live, is_query = in_half & (heads < HEADS + 2 * KV_HEADS), heads < HEADS
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * SIZE + columns
    low = tl.load(source, mask=live, other=0.0)
    high = tl.load(source + SIZE // 2, mask=live, other=0.0)

    x, y = low.to(tl.float32), high.to(tl.float32)
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1) / SIZE + epsilon)[:, None]
        x *= scale * _either(is_query, query_norm + columns, key_norm + columns, in_half)
        upper = columns + SIZE // 2
        y *= scale * _either(is_query, query_norm + upper, key_norm + upper, in_half)
    cosines = tl.load(cos + token * SIZE + columns, mask=in_half, other=0.0)
    sines = tl.load(sin + token * SIZE + columns, mask=in_half, other=0.0)
    rotates = heads < HEADS + KV_HEADS
    low = tl.where(rotates, (x * cosines - y * sines).to(low.dtype), low)
    high = tl.where(rotates, (y * cosines + x * sines).to(high.dtype), high)

    stays = live
    if pool is not None:
        stays = live & is_query
        target = pool + (tl.load(cells + token) * 2 * KV_HEADS + heads - HEADS) * SIZE + columns
        tl.store(target, _for_pool(low, pool), mask=live & (heads >= HEADS))
        tl.store(target + SIZE // 2, _for_pool(high, pool), mask=live & (heads >= HEADS))
    tl.store(source, low, mask=stays)
    tl.store(source + SIZE // 2, high, mask=stays)


@triton.jit(do_not_specialize_on_alignment=["cells"])
def store_int8(
    source,
    data,
    scales,
    cells,
    token_stride,
    head_stride,
    column_stride,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Quantises one head of one token into the pool."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    blocks = tl.arange(0, PADDED_BLOCKS)
    columns = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)
    at = source + token * token_stride + head * head_stride + columns * column_stride
    values = tl.load(at, mask=columns < SIZE, other=0.0).to(tl.float32)
    scale = (tl.max(tl.abs(values), 1) / 127).to(tl.float16)
    steps = tl.floor(values / tl.maximum(scale.to(tl.float32), 1e-30)[:, None] + 0.5)
    steps = tl.minimum(tl.maximum(steps, -127.0), 127.0)
    row = tl.load(cells + token) * HEADS + head
    tl.store(data + row * SIZE + columns, steps.to(tl.int8), mask=columns < SIZE)
    tl.store(scales + row * tl.cdiv(SIZE, BLOCK) + blocks, scale, mask=blocks * BLOCK < SIZE)


@triton.jit
def _either(condition, first, second, mask):
    return tl.where(
        condition, tl.load(first, mask=mask, other=0.0), tl.load(second, mask=mask, other=0.0)
    )


@triton.jit
def _for_pool(values, pool):
    if pool.dtype.element_ty == tl.float8e4nv:
        values = to_fp8(values.to(tl.float32))
    return values.to(pool.dtype.element_ty)


@triton.jit
def to_fp8(values):
    """Rounded to even beforehand, since Triton's interpreter drops a carry into the exponent."""
    bits = tl.clamp(values, -448.0, 448.0).to(tl.int32, bitcast=True)
    rounded = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20 << 20
    return rounded.to(tl.float32, bitcast=True).to(tl.float8e4nv)
