# mypy: ignore-errors
"""Triton kernels that read quantised weights as they are held, and unpack them in registers.

They take a row in spans: runs of up to 16 bytes that have one scale, and that one thread loads.
"""

import triton
import triton.language as tl

from backends.pytorch.layer_kernels import to_fp8


@triton.jit
def _read(
    codes,
    scales,
    zeros,
    table,
    rows,
    live,
    at,
    KIND: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SPANS: tl.constexpr,
    SPAN: tl.constexpr,
):
    """The numbers from column `at`, [rows, SPANS, SPAN], and their scales, [rows, SPANS]."""
    starts = at + tl.arange(0, SPANS) * SPAN
    wanted = live[:, None] & (starts < INPUTS)[None, :]
    groups = rows[:, None] * ((INPUTS + GROUP - 1) // GROUP) + (starts // GROUP)[None, :]
    scale = tl.load(scales + groups, mask=wanted, other=0)
    if KIND == "fp8" or KIND == "int8":
        places = (rows[:, None] * INPUTS + starts[None, :])[:, :, None] + tl.arange(0, SPAN)
        fields = tl.load(codes + places, mask=wanted[:, :, None], other=0)
    else:
        firsts = rows[:, None] * (INPUTS // 8) + (at // 8 + tl.arange(0, SPANS) * (SPAN // 8))
        places = firsts[:, :, None] + tl.arange(0, SPAN // 8)
        fields = _nibbles(tl.load(codes + places, mask=wanted[:, :, None], other=0))
    if KIND == "fp8":
        values = _from_fp8(fields)
    elif KIND == "table4":
        values = tl.load(table + fields)
    elif KIND == "mxfp4":
        # E2M1 is a float16 with its exponent's high bits clear, and so 2^14 too small.
        bits = ((fields & 7) << 9 | (fields & 8) << 12).to(tl.uint16)
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        zero = tl.full(groups.shape, 8 if KIND == "int4" else 0, tl.int32)
        if zeros is not None:
            zero = tl.load(zeros + groups, mask=wanted, other=0).to(tl.int32)
        values = _as_float(fields.to(tl.int32)) - _as_float(zero)[:, :, None]
    return values, scale.to(tl.float32)


@triton.jit
def _nibbles(words):
    """The eight of each word in order, which interleaving keeps in one thread."""
    first = tl.interleave(words & 15, words >> 16 & 15)
    second = tl.interleave(words >> 4 & 15, words >> 20 & 15)
    third = tl.interleave(words >> 8 & 15, words >> 24 & 15)
    fourth = tl.interleave(words >> 12 & 15, words >> 28 & 15)
    return tl.interleave(tl.interleave(first, third), tl.interleave(second, fourth))


@triton.jit
def _as_float(integers):
    """Too large by 1.5 * 2^23. A true conversion runs at a fraction of a GPU's speed."""
    return (integers + 0x4B400000).to(tl.float32, bitcast=True)


@triton.jit
def _from_fp8(octets):
    """int8 stands for a GPU with FP8 instructions. On others the bits go into a float16."""
    if octets.dtype == tl.int8:
        values = octets.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:
        wide = octets.to(tl.int32)
        bits = ((wide & 127) << 7 | (wide & 128) << 8).to(tl.uint16)
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return values


@triton.jit
def project_row(
    row,
    codes,
    scales,
    zeros,
    table,
    order,
    bias,
    norm,
    output,
    epsilon,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ADDS: tl.constexpr,
    KIND: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    SPANS: tl.constexpr,
    SPAN: tl.constexpr,
):
    """As `layer_kernels.project_row`. With a gate, each of its rows is followed by its partner."""
    lanes = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows, live = lanes, lanes < OUTPUTS
    if GATED:
        rows, live = lanes // 2 + lanes % 2 * OUTPUTS, lanes < 2 * OUTPUTS
    squares = tl.zeros([SPANS], tl.float32)
    sums = tl.zeros([ROWS, SPANS], tl.float32)
    for at in range(0, INPUTS, SPANS * SPAN):
        starts = at + tl.arange(0, SPANS) * SPAN
        columns, present = starts[:, None] + tl.arange(0, SPAN), (starts < INPUTS)[:, None]
        if order is not None:
            columns = tl.load(order + columns, mask=present, other=0)
        inputs = tl.load(row + columns, mask=present, other=0.0).to(tl.float32)
        if norm is not None:
            squares += tl.sum(inputs * inputs, 1)
            inputs *= tl.load(norm + columns, mask=present, other=0.0)
        values, scale = _read(
            codes, scales, zeros, table, rows, live, at, KIND, INPUTS, GROUP, SPANS, SPAN
        )
        sums += tl.sum(values * inputs[None, :, :], 2) * scale

    result = tl.sum(sums, 1)
    if norm is not None:
        result *= tl.rsqrt(tl.sum(squares, 0) / INPUTS + epsilon)
    if bias is not None:
        result += tl.load(bias + rows, mask=live, other=0.0)
    if GATED:
        gates, gated = tl.split(tl.reshape(result, (ROWS // 2, 2)))
        result = gates * tl.sigmoid(gates) * gated
        rows = tl.program_id(0).to(tl.int64) * (ROWS // 2) + tl.arange(0, ROWS // 2)
        live = rows < OUTPUTS
    if ADDS:
        result += tl.load(output + rows, mask=live, other=0.0)
    tl.store(output + rows, result.to(output.dtype.element_ty), mask=live)


@triton.jit(do_not_specialize=["count"])
def product(
    inputs,
    codes,
    scales,
    zeros,
    table,
    ends,
    output,
    count,
    OUTPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOKENS: tl.constexpr,
    KIND: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    SPANS: tl.constexpr,
    SPAN: tl.constexpr,
):
    """A tile of tokens by a tile of a matrix's rows.

    For a stack, `ends` says where each expert's tokens end. It is padded to a power of two,
    EXPERTS, and a program works out from it whose tile it has.
    """
    tile = tl.program_id(0)
    first, end, expert = tile * TOKENS, count, tile * 0
    if ends is not None:
        every = tl.arange(0, EXPERTS)
        lasts = tl.load(ends + every)
        firsts = tl.load(ends + every - 1, mask=every > 0, other=0)
        tiles = tl.cdiv(lasts - firsts, TOKENS)
        within = tile - (tl.cumsum(tiles, 0) - tiles)
        is_own = (within >= 0) & (within < tiles)
        first = tl.sum(tl.where(is_own, firsts + within * TOKENS, 0), 0)
        end, expert = tl.sum(tl.where(is_own, lasts, 0), 0), tl.sum(tl.where(is_own, every, 0), 0)
    if first < end:
        tokens = (first + tl.arange(0, TOKENS)).to(tl.int64)
        own = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
        rows, live = expert.to(tl.int64) * OUTPUTS + own, own < OUTPUTS
        sums = tl.zeros([ROWS, TOKENS], tl.float32)
        for at in range(0, INPUTS, SPANS * SPAN):
            columns = at + tl.arange(0, SPANS * SPAN)
            present = (columns < INPUTS)[:, None] & (tokens < end)[None, :]
            block = tl.load(inputs + tokens * INPUTS + columns[:, None], mask=present, other=0.0)
            values, scale = _read(
                codes, scales, zeros, table, rows, live, at, KIND, INPUTS, GROUP, SPANS, SPAN
            )
            weights = tl.reshape(values * scale[:, :, None], (ROWS, SPANS * SPAN))
            # Tensor cores can take their first operand from registers.
            sums = tl.dot(weights.to(block.dtype), block, sums, input_precision="ieee")
        wanted = live[:, None] & (tokens < end)[None, :]
        tl.store(output + tokens * OUTPUTS + own[:, None], sums.to(output.dtype.element_ty), wanted)


@triton.jit
def unpack(
    codes,
    scales,
    zeros,
    table,
    output,
    OUTPUTS: tl.constexpr,
    KIND: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    SPANS: tl.constexpr,
    SPAN: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    at, live = tl.program_id(1) * SPANS * SPAN, rows < OUTPUTS
    values, scale = _read(
        codes, scales, zeros, table, rows, live, at, KIND, INPUTS, GROUP, SPANS, SPAN
    )
    weights = tl.reshape(values * scale[:, :, None], (ROWS, SPANS * SPAN))
    columns = at + tl.arange(0, SPANS * SPAN)
    wanted = live[:, None] & (columns < INPUTS)[None, :]
    tl.store(output + rows[:, None] * INPUTS + columns, weights.to(output.dtype.element_ty), wanted)


@triton.jit
def round_to_fp8(inputs, output, scales, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr):
    """With a scale for each token."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_SIZE)
    values = tl.load(inputs + token * SIZE + columns, mask=columns < SIZE, other=0.0)
    values = values.to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 0), 1e-12) / 448.0
    tl.store(scales + token, scale)
    tl.store(output + token * SIZE + columns, to_fp8(values / scale), columns < SIZE)
