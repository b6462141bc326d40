// Products of matrices of 16-bit numbers, which lie two to a 32-bit cell.
//
// One instruction multiplies twice as many of them as it would floats. With AMX they are bfloat16.
// Otherwise they are integers, and each vector is scaled to a length of 32,767: no dot product of
// two can then overflow, and they are about as exact as float16.

#pragma once
#include "vectors.h"

// A product has SIDE rows and SIDE columns, and a row of it is SPAN vectors.
enum { SIDE = 32, SPAN = SIDE / LANES };

typedef int32_t Cell __attribute__((may_alias));

#ifdef __AMX_TILE__
enum { IS_SCALED = 0 };

INLINE Ints paired(Floats low, Floats high) {
    return (Ints)(((Bits)low + 0x8000) >> 16 | (((Bits)high + 0x8000) & 0xFFFF0000));
}

INLINE Floats sums_at(const Cell *sums) { return FLOATS(sums); }

INLINE void begin_products(void) {
    static const struct { uint8_t palette, unused[15]; uint16_t bytes[16]; uint8_t rows[16]; } shapes = {
        1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&shapes);
}

INLINE void end_products(void) { _tile_release(); }
#else
enum { IS_SCALED = 1 };

INLINE Ints paired(Floats low, Floats high) { return (rounded(low) & 0xFFFF) | (Ints)((Bits)rounded(high) << 16); }
INLINE Floats sums_at(const Cell *sums) { return floats_of(INTS(sums)); }
INLINE void begin_products(void) {}
INLINE void end_products(void) {}
#endif

// What a step of the integers is worth, in a vector whose squares add up to `squares`.
INLINE Floats unit_for(Floats squares) {
    if (!IS_SCALED) return all(1);
    return WIDE(sqrt_ps)(squares) * (1 / 32700.f) + 1e-30f;
}

// Writes `size` floats, a multiple of SIDE, as half as many cells, and returns their unit.
INLINE float narrow(const float *values, int size, Cell *cells) {
    Floats squares[2] = {0};
    for (int at = 0; IS_SCALED && at < size; at += 2 * LANES)
        EACH(i, 2) squares[i] += FLOATS(values + at + i * LANES) * FLOATS(values + at + i * LANES);
    float unit = unit_for(all(total_of(squares[0] + squares[1])))[0], factor = 1 / unit;
    for (int at = 0; at < size; at += 2 * LANES)
        INTS(cells + at / 2) = paired(FLOATS(values + at) * factor, FLOATS(values + at + LANES) * factor);
    return unit;
}

// `left` has rows of `depth` cells, `step` apart, and `right` has `depth` rows of SIDE cells. Only the first
// `rows` rows of the sums are wanted, but `left` must have SIDE. With AMX, `depth` is a multiple of 16.
// With `quads`, which needs AVX-512, a cell is four bytes, unsigned on the left, and the sums are integers.
// Meanwhile `bytes` at `ahead` are fetched, a little at a time.
#ifdef __AMX_TILE__
#define ADD_TILES(sums, a, b) if (quads) _tile_dpbusd(sums, a, b); else _tile_dpbf16ps(sums, a, b)

INLINE void multiply_cells(bool quads, const Cell *left, int64_t step, int rows, const Cell *right, int depth, Cell *sums,
                           const char *ahead, size_t bytes) {
    // GCC 12 does not know that tiles are loaded from memory.
    __asm__ volatile("" ::: "memory");
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    size_t part = bytes ? GGML_PAD((unsigned)bytes / (depth / 16), 64) : 0;
    for (int at = 0; at < depth; at += 16, ahead += part) {
        fetch_ahead(ahead, part);
        _tile_loadd(4, left + at, 4 * step);
        _tile_loadd(6, right + at * SIDE, 4 * SIDE);
        ADD_TILES(0, 4, 6);
        _tile_loadd(7, right + at * SIDE + 16, 4 * SIDE);
        ADD_TILES(1, 4, 7);
        if (rows <= 16) continue;
        _tile_loadd(5, left + 16 * step + at, 4 * step);
        ADD_TILES(2, 5, 6);
        ADD_TILES(3, 5, 7);
    }
    _tile_stored(0, sums, 4 * SIDE);
    _tile_stored(1, sums + 16, 4 * SIDE);
    _tile_stored(2, sums + 16 * SIDE, 4 * SIDE);
    _tile_stored(3, sums + 16 * SIDE + 16, 4 * SIDE);
    __asm__ volatile("" ::: "memory");
}
#else
INLINE Ints with_products(bool quads, Ints sums, Ints a, Ints b) {
    // With intrinsics, GCC copies or regroups the sums, and runs out of registers.
#ifdef __AVX512F__
    if (quads) __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    else __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#else
    __asm__("vpaddd %1, %0, %0" : "+x"(sums) : "x"(_mm256_madd_epi16((Raw)a, (Raw)b)));
#endif
    return sums;
}

INLINE void multiply_cells(bool quads, const Cell *left, int64_t step, int rows, const Cell *right, int depth, Cell *sums,
                           const char *ahead, size_t bytes) {
    enum { TOGETHER = LANES / 2 };
    size_t part = bytes ? GGML_PAD((unsigned)bytes / (SPAN / 2 * ((rows + TOGETHER - 1) / TOGETHER)), 64) : 0;
    for (int column = 0; column < SIDE; column += 2 * LANES)
        for (int row = 0; row < rows; row += TOGETHER, ahead += part) {
            fetch_ahead(ahead, part);
            Ints totals[TOGETHER][2];
            UNROLLED(r, TOGETHER) EACH(i, 2) totals[r][i] = (Ints){0};
            const Cell *own = left + row * step, *other = right + column;
            _Pragma("GCC unroll 4") for (const Cell *end = own + depth; own < end; own++, other += SIDE) {
                Ints both[2] = {INTS(other), INTS(other + LANES)};
                UNROLLED(r, TOGETHER) EACH(i, 2)
                    totals[r][i] = with_products(quads, totals[r][i], (Ints)WIDE(set1_epi32)(own[r * step]), both[i]);
            }
            UNROLLED(r, TOGETHER) EACH(i, 2) INTS(sums + (row + r) * SIDE + column + i * LANES) = totals[r][i];
        }
}
#endif
