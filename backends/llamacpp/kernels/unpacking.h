// Reads each quantised type. All of them become unsigned bytes with a scale, as `Numbers` says.

#pragma once
#include "lanes.h"

// One part of LANES rows. A quad is four neighbouring values, and a span of four has two scales.
typedef struct { Bits quads[QUADS]; Floats scales[2], offset; } Part;

// The field of `width` bits at bit `from` of each byte, moved to bit `to`.
INLINE Bits field(Bits bytes, int from, int width, int to) {
    return (from > to ? bytes >> (from - to) : bytes << (to - from)) & 0x01010101u * (((1 << width) - 1) << to);
}

INLINE Floats byte_of(Bits bytes, int at) { return to_floats(bytes >> 8 * at & 255); }
INLINE Floats signed_byte_of(Bits bytes, int at) { return to_floats((Bits)((Ints)(bytes << (24 - 8 * at)) >> 24)); }

INLINE Bits looked_up(enum ggml_type type, Bits nibbles) {
    __m128i uneven = _mm_setr_epi8(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113);
    __m128i doubled_fp4 = _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);
    __m128i table = _mm_add_epi8(type == GGML_TYPE_MXFP4 ? doubled_fp4 : uneven, _mm_set1_epi8(FORMATS[type].numbers.bias));
    return (Bits)WIDE(shuffle_epi8)(in_every_16_bytes(table), (Raw)nibbles);
}

#define WORD(i) (((const Bits *)(block + FORMATS[type].small_bytes * STRIP))[(i) * VECTORS + v])
#define SMALL(i) (block + 2 * ((i) * STRIP + v * LANES))
// Four words, whose low nibbles are the first sixteen values.
#define NIBBLES(first) field(WORD((first) + q % 4), q / 4 * 4, 4, 0)

// Quad `q` of part `p` of a block, for vector `v` of its rows.
INLINE Bits quad_of(enum ggml_type type, const uint8_t *block, int v, int p, int q) {
    switch (type) {
    case GGML_TYPE_Q4_0: case GGML_TYPE_Q4_1: return NIBBLES(0);
    case GGML_TYPE_Q5_0: case GGML_TYPE_Q5_1: return NIBBLES(1) | field(WORD(0), q, 1, 4);
    case GGML_TYPE_IQ4_NL: case GGML_TYPE_MXFP4: return looked_up(type, NIBBLES(0));
    case GGML_TYPE_IQ4_XS: return looked_up(type, NIBBLES(1 + 4 * p));
    case GGML_TYPE_Q3_K: return field(WORD(8 + p / 4 * 8 + q), p % 4 * 2, 2, 0) | field(WORD(q), p, 1, 2);
    case GGML_TYPE_Q4_K: return field(WORD(3 + p / 2 * 8 + q), p % 2 * 4, 4, 0);
    case GGML_TYPE_Q5_K: return field(WORD(11 + p / 2 * 8 + q), p % 2 * 4, 4, 0) | field(WORD(3 + q), p, 1, 4);
    case GGML_TYPE_Q6_K:
        return field(WORD(p / 4 * 16 + p % 2 * 8 + q), p % 4 / 2 * 4, 4, 0) | field(WORD(32 + p / 4 * 8 + q), p % 4 * 2, 2, 4);
    default: return WORD(q) ^ 0x80808080;
    }
}

// Q4_K and Q5_K have eight scales and eight offsets of six bits, in three words.
INLINE Floats six_bits(enum ggml_type type, const uint8_t *block, int v, int p, int is_offset) {
    if (p < 4) return byte_of(field(WORD(is_offset), 0, 6, 0), p);
    return byte_of(field(WORD(2), 4 * is_offset, 4, 0) | field(WORD(is_offset), 6, 2, 4), p - 4);
}

// `s` counts the scales of a block.
INLINE Floats scale_of(enum ggml_type type, const uint8_t *block, int v, int p, int s) {
    switch (type) {
    // The values in the table are doubled. The smallest scale, 2^-127, becomes 0.
    case GGML_TYPE_MXFP4: return (Floats)(words_of_bytes(block + v * LANES) << 23) * 0.5f;
    case GGML_TYPE_IQ4_XS:
        return from_halves(SMALL(0)) * to_floats(((WORD(0) >> 4 * p & 15) | (words_of_shorts(SMALL(1)) << 4 >> 2 * p & 48)) - 32);
    case GGML_TYPE_Q3_K:
        return from_halves(SMALL(0)) * (byte_of(field(WORD(24 + s / 4 % 2), s / 8 * 4, 4, 0) | field(WORD(26), s / 4 * 2, 2, 4), s % 4) - 32);
    case GGML_TYPE_Q4_K: case GGML_TYPE_Q5_K: return from_halves(SMALL(0)) * six_bits(type, block, v, p, 0);
    case GGML_TYPE_Q6_K: return from_halves(SMALL(0)) * signed_byte_of(WORD(48 + s / 4), s % 4);
    default: return from_halves(SMALL(0));
    }
}

INLINE Floats offset_of(enum ggml_type type, const uint8_t *block, int v, int p) {
    if (FORMATS[type].parts == 1) return from_halves(SMALL(1));
    return -from_halves(SMALL(1)) * six_bits(type, block, v, p, 1);
}

INLINE void unpack(Part *part, enum ggml_type type, const uint8_t *block, int v, int p) {
    int scales = QUADS / FORMATS[type].numbers.span;
    UNROLLED(q, QUADS) part->quads[q] = quad_of(type, block, v, p, q);
    EACH(s, scales) part->scales[s] = scale_of(type, block, v, p, p * scales + s);
    if (FORMATS[type].numbers.has_offset) part->offset = offset_of(type, block, v, p);
}
