// Turns 32 of ggml's rows into a strip, which products.h describes.

#include "products.h"

enum { WORD = 4 * STRIP };

// Of eight rows. `words` is at least four, and where it is uneven the last four overlap the others.
INLINE void transpose_words(uint8_t *to, const uint8_t *from, size_t step, int words) {
    for (int at = 0; at < words; at += 4) {
        int first = least(at, words - 4);
        __m256i rows[4], twos[4];
        EACH(r, 4) rows[r] = _mm256_loadu2_m128i((void *)(from + (r + 4) * step + 4 * first), (void *)(from + r * step + 4 * first));
        EACH(i, 2) twos[i] = _mm256_unpacklo_epi32(rows[2 * i], rows[2 * i + 1]);
        EACH(i, 2) twos[2 + i] = _mm256_unpackhi_epi32(rows[2 * i], rows[2 * i + 1]);
        EACH(i, 2) {
            _mm256_storeu_si256((void *)(to + (first + 2 * i) * WORD), _mm256_unpacklo_epi64(twos[2 * i], twos[2 * i + 1]));
            _mm256_storeu_si256((void *)(to + (first + 2 * i + 1) * WORD), _mm256_unpackhi_epi64(twos[2 * i], twos[2 * i + 1]));
        }
    }
}

// Q5_0 and Q5_1 have the fifth bit of value 4q + j at bit 4q + j. It moves to 8j + q, as in a K type.
static void spread_fifth_bits(uint32_t *restrict words) {
    static const struct { int distance; uint32_t mask; } swaps[] = {{1, 0x22222222}, {3, 0x0A0A0A0A}, {6, 0x00CC00CC}, {12, 0x0000F0F0}};
    for (int r = 0; r < STRIP; r++) EACH(i, 4) {
        uint32_t differing = (words[r] ^ words[r] >> swaps[i].distance) & swaps[i].mask;
        words[r] ^= differing | differing << swaps[i].distance;
    }
}

// F16 can only be widened from a run of halves, so a pair's first weights go before its second ones.
static void part_pairs(uint8_t *pair) {
    __m256i order = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15)), apart[4];
    EACH(v, 4) apart[v] = _mm256_permute4x64_epi64(_mm256_shuffle_epi8(_mm256_loadu_si256((__m256i *)pair + v), order), 0xD8);
    EACH(v, 4) _mm256_storeu2_m128i((__m128i *)pair + 4 + v, (__m128i *)pair + v, apart[v]);
}

static void pack_block(enum ggml_type type, uint8_t *packed, const uint8_t *plain, size_t step) {
    Format f = FORMATS[type];
    if (f.small_bytes == 1) for (int r = 0; r < STRIP; r++) packed[r] = plain[r * step];
    for (int half = 0; half < f.small_bytes / 2; half++)
        _Pragma("GCC unroll 8") for (int r = 0; r < STRIP; r++)
            memcpy(packed + 2 * (half * STRIP + r), plain + r * step + f.small_at + 2 * half, 2);
    uint8_t *words = packed + f.small_bytes * STRIP;
    for (int r = 0; r < STRIP; r += 8)
        transpose_words(words + 4 * r, plain + r * step + (f.small_at ? 0 : f.small_bytes), step, (f.bytes - f.small_bytes) / 4);
    if (type == GGML_TYPE_Q5_0 || type == GGML_TYPE_Q5_1) spread_fifth_bits((uint32_t *)words);
    if (type == GGML_TYPE_F16) for (int pair = 0; pair < PART / 2; pair++) part_pairs(words + pair * WORD);
}

void pack_strip(enum ggml_type type, uint8_t *packed, const uint8_t *plain, size_t step, int rows, size_t bytes) {
    size_t block = FORMATS[type].bytes;
    for (size_t at = 0; at < bytes; at += block, packed += STRIP * block) {
        if (rows == STRIP && at + block <= bytes) {
            pack_block(type, packed, plain + at, step);
            continue;
        }
        uint8_t padded[STRIP][block];
        memset(padded, 0, sizeof padded);
        for (int r = 0; r < rows; r++) memcpy(padded[r], plain + r * step + at, least(block, bytes - at));
        pack_block(type, packed, padded[0], block);
    }
}
