// What the kernels share.

#pragma once
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "ggml.h"

#define INLINE static inline __attribute__((always_inline))
#define EACH(i, n) _Pragma("GCC unroll 4") for (int i = 0; i < (n); i++)

// The start of ggml_compute_params, which is in no public header.
typedef struct { int number, count; size_t scratch_bytes; void *scratch, *pool; } Thread;
typedef struct ggml_tensor Tensor;

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// Where a thread's share of `total` starts, or with `is_end`, where the next one's does.
INLINE int64_t share(const Thread *thread, int64_t total, int is_end) {
    return total * (thread->number + is_end) / thread->count;
}

INLINE __m256 widen(const uint16_t *halves) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)halves));
}

// Lane j of result i is lane i of vector j.
INLINE void transpose(const __m256i *in, __m256i *out) {
    __m256i twos[8], fours[8];
    EACH(i, 4) {
        twos[2 * i] = _mm256_unpacklo_epi32(in[2 * i], in[2 * i + 1]);
        twos[2 * i + 1] = _mm256_unpackhi_epi32(in[2 * i], in[2 * i + 1]);
    }
    EACH(i, 4) {
        int from = i / 2 * 4 + i % 2;
        fours[2 * i] = _mm256_unpacklo_epi64(twos[from], twos[from + 2]);
        fours[2 * i + 1] = _mm256_unpackhi_epi64(twos[from], twos[from + 2]);
    }
    EACH(i, 4) {
        out[i] = _mm256_permute2x128_si256(fours[i], fours[i + 4], 0x20);
        out[i + 4] = _mm256_permute2x128_si256(fours[i], fours[i + 4], 0x31);
    }
}

INLINE float largest_of(__m256 v) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return half[0] > half[1] ? half[0] : half[1];
}

INLINE __m128 four_sums(const __m256 *v) {
    __m256 pairs = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
    return _mm256_castps256_ps128(pairs) + _mm256_extractf128_ps(pairs, 1);
}

// e to the x, for x <= 0, as a power of two times a Taylor series. NaN stays NaN.
INLINE __m256 exponential(__m256 x) {
    static const float terms[] = {1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    __m256 vanishes = _mm256_cmp_ps(x, _mm256_set1_ps(-80), _CMP_LT_OQ);
    __m256 power = _mm256_round_ps(x * (float)M_LOG2E, _MM_FROUND_TO_NEAREST_INT);
    __m256 rest = x - power * (float)M_LN2, series = _mm256_set1_ps(1 / 720.f);
    for (int i = 0; i < 6; i++) series = _mm256_fmadd_ps(series, rest, _mm256_set1_ps(terms[i]));
    __m256i bits = _mm256_slli_epi32(_mm256_cvtps_epi32(power + 127), 23);
    return _mm256_andnot_ps(vanishes, series * _mm256_castsi256_ps(bits));
}

INLINE float sum_of(__m256 v) { return four_sums((__m256[]){v, v, v, v})[0]; }
