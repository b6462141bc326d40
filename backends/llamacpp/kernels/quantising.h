// Turns a token's values into bytes, with a scale for each part.

#pragma once
#include "lanes.h"

// `starts` are what each run's sum must start from, to take away the weights' bias.
typedef struct { int32_t quads[QUADS], starts[LANES == 8 ? 4 : 2]; float scale, sum; } Token;

INLINE __m256 sizes_of(__m256 values) { return _mm256_andnot_ps(_mm256_set1_ps(-0.f), values); }

// The size that becomes 127. AVX2 sums in 16 bits, and there it is raised where a sum could overflow.
INLINE float range_of(const __m256 *values, Numbers numbers) {
    __m256 most = {0}, runs = {0};
    EACH(i, 4) most = _mm256_max_ps(most, sizes_of(values[i]));
    if (LANES > 8) return largest_of(most);
    // Two products of an unsigned byte must fit, whatever is taken away after.
    if (numbers.bias + numbers.reach > 128)
        EACH(i, 2) most = _mm256_max_ps(most, sizes_of(_mm256_hadd_ps(values[2 * i], values[2 * i + 1])));
    // A run sums the first two values of each of its quads, or the last two. Rounding adds 1 a quad.
    if (numbers.reach * numbers.run > 128) EACH(i, 4) {
        runs = (2 * i % numbers.run ? runs : (__m256){0}) + sizes_of(values[i]);
        if ((2 * i + 2) % numbers.run) continue;
        __m256 pairs = runs + _mm256_permute_ps(runs, 0xB1);
        pairs += _mm256_permute2f128_ps(pairs, pairs, 1);
        most = _mm256_max_ps(most, pairs * (127.f / (INT16_MAX / numbers.reach - numbers.run)));
    }
    return largest_of(most);
}

INLINE void quantise(Token *token, const float *floats, Numbers numbers) {
    __m256 values[4];
    __m256i whole[4];
    EACH(i, 4) values[i] = _mm256_loadu_ps(floats + 8 * i);
    float range = range_of(values, numbers), factor = range > 1e-36f ? 127 / range : 0;
    EACH(i, 4) whole[i] = _mm256_cvtps_epi32(values[i] * factor);
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(whole[0], whole[1]), _mm256_packs_epi32(whole[2], whole[3]));
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    _mm256_storeu_si256((__m256i *)token->quads, bytes);
    token->scale = range * (1 / 127.f);
    // Each lane has the two sums of a quad's pairs, and then those of a run.
    int run = LANES > 8 ? numbers.span : numbers.run;
    __m256i sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes);
    sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0xB1));
    if (run > 2) sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0x4E));
    if (run > 4) sums = _mm256_add_epi16(sums, _mm256_permute2x128_si256(sums, sums, 1));
    __m256i bias = _mm256_set1_epi16(-numbers.bias);
    __v8si starts = (__v8si)(LANES > 8 ? _mm256_madd_epi16(sums, bias) : _mm256_mullo_epi16(sums, bias));
    EACH(i, QUADS / run) token->starts[i] = starts[i * run];
    if (numbers.has_offset) token->sum = (((__v16hi)sums)[0] + ((__v16hi)sums)[1]) * token->scale;
}
