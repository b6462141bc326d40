// Rounds an encoder's weights and inputs to 8 bits, with AVX-512.
//
// A few of a token's numbers are far larger than the rest, and would leave those only two or three
// bits. So both sides are first rotated in the same way, which changes no dot product and spreads
// each number over TURN of them: signs are flipped in a fixed pattern, and a Hadamard transform follows.

#pragma once
#include "cells.h"

enum { TURN = 128, TURN_VECTORS = TURN / LANES };

#ifdef __AVX512F__
INLINE Floats negated(__mmask16 where, Floats x) { return _mm512_mask_xor_ps(x, where, x, all(-0.f)); }
INLINE Floats butterfly(Floats x, Floats partners, __mmask16 seconds) { return x * negated(seconds, all(1)) + partners; }

// It also makes the vector longer, by the root of TURN. Returns the largest sizes.
INLINE Floats rotate(const float *values, float *rotated, Floats most) {
    static const uint16_t flips[TURN_VECTORS] = {0x243F, 0x6A88, 0x85A3, 0x08D3, 0x1319, 0x8A2E, 0x0370, 0x7344};
    Floats x[TURN_VECTORS];
    UNROLLED(i, TURN_VECTORS) {
        x[i] = negated(flips[i], FLOATS(values + LANES * i));
        x[i] = butterfly(x[i], _mm512_permute_ps(x[i], 0xB1), 0xAAAA);
        x[i] = butterfly(x[i], _mm512_permute_ps(x[i], 0x4E), 0xCCCC);
        x[i] = butterfly(x[i], _mm512_shuffle_f32x4(x[i], x[i], 0xB1), 0xF0F0);
        x[i] = butterfly(x[i], _mm512_shuffle_f32x4(x[i], x[i], 0x4E), 0xFF00);
    }
    EACH(round, 3) UNROLLED(i, TURN_VECTORS) if (!(i >> round & 1)) {
        Floats first = x[i], second = x[i | 1 << round];
        x[i] = first + second, x[i | 1 << round] = first - second;
    }
    UNROLLED(i, TURN_VECTORS) most = _mm512_range_ps(most, FLOATS(rotated + LANES * i) = x[i], 0b1011);
    return most;
}

// As `narrow`, for a multiple of TURN floats. The instructions take one side unsigned, so `offset` is 128 for that side.
INLINE float narrow_to_bytes(const float *values, int size, Cell *cells, int offset, float *rotated) {
    Floats most = {0}, check = {0};
    for (int at = 0; at < size; at += TURN) most = rotate(values + at, rotated + at, most), check += FLOATS(rotated + at) * 0;
    float unit = maximum(most) / 127 + 1e-30f, factor = 1 / unit;
    for (int at = 0; at < size; at += 4 * LANES) {
        Raw whole[4];
        EACH(i, 4) whole[i] = (Raw)rounded(FLOATS(rotated + at + LANES * i) * factor);
        Raw bytes = _mm512_packs_epi16(_mm512_packs_epi32(whole[0], whole[1]), _mm512_packs_epi32(whole[2], whole[3]));
        INTS(cells + at / 4) = (Ints)_mm512_add_epi8(bytes, _mm512_set1_epi8(offset));
    }
    // A NaN would otherwise be lost.
    return unit / sqrtf(TURN) + check[0];
}
#else
// Without VNNI, bytes are multiplied no faster than pairs.
INLINE float narrow_to_bytes(const float *values, int size, Cell *cells, int offset, float *rotated) { __builtin_trap(); }
#endif
