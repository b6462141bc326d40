// The blocks of Q4_K and Q6_K weights and of their activations, and how to unpack them.

#pragma once
#include "shared.h"

enum { BLOCK = 256, LANES = 8 };

// A block of eight rows, as ggml repacks Q4_K at load. The rows take turns of eight bytes.
typedef struct { uint16_t scale[LANES], offset_scale[LANES]; uint8_t parts[8][12], nibbles[1024]; } Q4;
typedef struct { uint8_t low[128], high[64]; int8_t scales[16]; uint16_t scale; } Q6;
// A block of activations, with the sum of each sixteen. It is as large as ggml's Q8_K.
typedef struct { int32_t quads[BLOCK / 4], sums[8]; float scale; } Token;
// A block of eight rows. A weight is scale * scales * quads - offset_scale * offsets.
typedef struct { __m256i quads[BLOCK / 4], scales[16], offsets[8]; __m256 scale, offset_scale; } Lanes;

INLINE __m256i load(const void *at) { return _mm256_loadu_si256(at); }

INLINE __m256i bits(__m256i bytes, int first, int mask) {
    __m256i moved = first < 0 ? _mm256_slli_epi16(bytes, -first) : _mm256_srli_epi16(bytes, first);
    return moved & _mm256_set1_epi8(mask);
}

INLINE __m256i add_products(__m256i sums, __m256i a, __m256i b) {
    return _mm256_add_epi32(sums, _mm256_madd_epi16(a, b));
}

// Of four runs of 32 values, whose low bits are in one of two vectors and high bits in a third.
INLINE __m256i q6_values(__m256i low, __m256i high, int run) {
    return bits(low, run / 2 * 4, 15) | bits(high, 2 * run - 4, 48);
}

static void quantise(Token *token, const float *values) {
    __m256 most = {0};
    for (int at = 0; at < BLOCK; at += 8)
        most = _mm256_max_ps(most, _mm256_andnot_ps(_mm256_set1_ps(-0.f), _mm256_loadu_ps(values + at)));
    float largest = largest_of(most), factor = largest ? 127 / largest : 0;
    token->scale = largest / 127;
    for (int part = 0; part < 8; part++) {
        __m256i whole[4];
        EACH(i, 4) whole[i] = _mm256_cvtps_epi32(_mm256_loadu_ps(values + 32 * part + 8 * i) * factor);
        __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(whole[0], whole[1]), _mm256_packs_epi32(whole[2], whole[3]));
        bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        _mm256_storeu_si256((__m256i *)token->quads + part, bytes);
        // The instruction sums eight unsigned bytes, so each is first raised by 128.
        __m256i eights = _mm256_sad_epu8(bytes ^ _mm256_set1_epi8(-128), _mm256_setzero_si256());
        uint16_t first = eights[0] + eights[1] - 2048, second = eights[2] + eights[3] - 2048;
        token->sums[part] = first | (uint32_t)second << 16;
    }
}

// Twelve bytes hold eight scales and eight offsets of six bits. Each ends in both halves of a lane.
INLINE void unpack_part(const uint8_t *part, __m256i *scales, __m256i *offsets) {
    __m256i words = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)part));
    __m256i low = _mm256_srlv_epi32(_mm256_shuffle_epi32(words, 0x98), _mm256_setr_epi32(0, 0, 0, 4, 0, 0, 0, 4));
    __m256i top = _mm256_srli_epi32(_mm256_shuffle_epi32(words, 0x50), 2);
    __m256i bytes = (low & _mm256_set1_epi64x(0x0F0F0F0F3F3F3F3F)) | (top & _mm256_set1_epi64x(0x3030303000000000));
    __m256i twice = (__m256i)((__v8su){0, 1, 2, 3, 4, 5, 6, 7} * 0x10001 + 0x80008000);
    *scales = _mm256_shuffle_epi8(bytes, twice);
    *offsets = _mm256_shuffle_epi8(bytes, twice | _mm256_set1_epi16(8));
}

static void unpack_q4(Lanes *lanes, const Q4 *block) {
    for (int turn = 0; turn < 16; turn++) {
        const __m128i *twos = (const __m128i *)(block->nibbles + 64 * turn);
        __builtin_prefetch((const char *)(block + 1) + 72 * turn);
        __builtin_prefetch((const char *)(block + 1) + 72 * turn + 36);
        __m256 a = (__m256)_mm256_loadu2_m128i(twos + 2, twos), b = (__m256)_mm256_loadu2_m128i(twos + 3, twos + 1);
        __m256i quads[2] = {(__m256i)_mm256_shuffle_ps(a, b, 0x88), (__m256i)_mm256_shuffle_ps(a, b, 0xDD)};
        EACH(i, 2) EACH(h, 2) lanes->quads[turn / 4 * 16 + h * 8 + turn % 4 * 2 + i] = bits(quads[i], 4 * h, 15);
    }
    for (int part = 0; part < 8; part++) unpack_part(block->parts[part], lanes->scales + part, lanes->offsets + part);
    lanes->scale = widen(block->scale), lanes->offset_scale = widen(block->offset_scale);
}

INLINE void columns(__m256i *out, const uint8_t *first, size_t step) {
    __m256i rows[LANES];
    _Pragma("GCC unroll 8") for (int r = 0; r < LANES; r++) rows[r] = load(first + r * step);
    transpose(rows, out);
}

static void unpack_q6(Lanes *lanes, const Q6 *block, int64_t blocks) {
    __m256i low[8], high[8], scales[LANES];
    uint16_t scale[LANES];
    EACH(quarter, 4) {
        int half = quarter / 2, side = quarter % 2;
        if (!side) columns(high, block->high + 32 * half, blocks * sizeof(Q6));
        columns(low, block->low + 32 * quarter, blocks * sizeof(Q6));
        for (int i = 0; i < 8; i++) EACH(h, 2)
            lanes->quads[32 * half + 16 * h + 8 * side + i] = q6_values(low[i], high[i], 2 * h + side);
    }
    for (int r = 0; r < LANES; r++) {
        const Q6 *own = block + r * blocks;
        EACH(line, 4) __builtin_prefetch((const char *)(own + 1) + 64 * line);
        scales[r] = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)own->scales));
        scale[r] = own->scale;
    }
    transpose(scales, lanes->offsets);
    for (int i = 0; i < 8; i++) {
        lanes->scales[2 * i] = _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(lanes->offsets[i], 0xA0), 0xA0);
        lanes->scales[2 * i + 1] = _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(lanes->offsets[i], 0xF5), 0xF5);
    }
    lanes->scale = widen(scale), lanes->offset_scale = lanes->scale * 32;
}
