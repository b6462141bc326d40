// Vectors as wide as the instructions that a file is compiled for.

#pragma once
#include "shared.h"

#ifdef __AVX512F__
enum { LANES = 16 };
#define WIDE(name) _mm512_##name
#else
enum { LANES = 8 };
#define WIDE(name) _mm256_##name
#endif

#define UNROLLED(i, n) _Pragma("GCC unroll 16") for (int i = 0; i < (n); i++)
#define VECTOR __attribute__((vector_size(4 * LANES), aligned(4), may_alias))
#define FLOATS(address) (*(Floats *)(address))
#define INTS(address) (*(Ints *)(address))

typedef float Floats VECTOR;
typedef int32_t Ints VECTOR;
typedef uint32_t Bits VECTOR;
// What the integer intrinsics take.
typedef long long Raw VECTOR;

INLINE Floats all(float value) { return WIDE(set1_ps)(value); }
INLINE Floats floats_of(Ints whole) { return WIDE(cvtepi32_ps)((Raw)whole); }
INLINE Ints rounded(Floats x) { return (Ints)WIDE(cvtps_epi32)(x); }
// If either is NaN, the result is `b`.
INLINE Floats larger(Floats a, Floats b) { return WIDE(max_ps)(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return WIDE(min_ps)(a, b); }
INLINE Floats chosen(Ints where, Floats a, Floats b) { return (Floats)((where & (Ints)a) | (~where & (Ints)b)); }

#ifdef __AVX512F__
INLINE __m256 upper_half(Floats v) { return _mm512_extractf32x8_ps(v, 1); }
INLINE __m256 folded(Floats v) { return _mm512_castps512_ps256(v) + upper_half(v); }
INLINE float maximum(Floats v) { return largest_of(_mm256_max_ps(_mm512_castps512_ps256(v), upper_half(v))); }
INLINE Floats reciprocal(Floats x) { return _mm512_rcp14_ps(x); }
INLINE Floats from_halves(const void *at) { return _mm512_cvtph_ps(_mm256_loadu_si256(at)); }
INLINE Floats all_of_half(uint16_t half) { return _mm512_cvtph_ps(_mm256_set1_epi16(half)); }
INLINE Floats from_bytes(const void *at) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(at))); }
#else
INLINE __m256 folded(Floats v) { return v; }
INLINE float maximum(Floats v) { return largest_of(v); }
INLINE Floats reciprocal(Floats x) { return 1 / x; }
INLINE Floats from_halves(const void *at) { return widen(at); }
INLINE Floats all_of_half(uint16_t half) { return _mm256_cvtph_ps(_mm_set1_epi16(half)); }
INLINE Floats from_bytes(const void *at) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(at))); }
#endif

INLINE float total_of(Floats v) {
    __m256 eight = folded(v);
    __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
    four += _mm_movehl_ps(four, four);
    return four[0] + four[1];
}

INLINE __m128 four_totals(const Floats *v) {
    return four_sums((__m256[]){folded(v[0]), folded(v[1]), folded(v[2]), folded(v[3])});
}

// Two to the x, within 4 parts in a million, for x < 128. It is 0 far below 0, and NaN stays NaN.
INLINE Floats power_of_two(Floats x) {
#ifdef __AVX512F__
    Floats rest = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#else
    x = larger(all(-127), x);
    Floats whole = _mm256_floor_ps(x), rest = x - whole;
#endif
    Floats series = (((rest * 0.01342668f + 0.05224247f) * rest + 0.24128021f) * rest + 0.69304484f) * rest + 1;
#ifdef __AVX512F__
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, all(-126), _CMP_NLT_UQ), series, x);
#else
    return series * (Floats)((Bits)(rounded(whole) + 127) << 23);
#endif
}

INLINE Floats logistic(Floats x) { return 1 / (1 + power_of_two(smaller(all(120), x * (float)-M_LOG2E))); }

// Into the second-level cache.
INLINE void fetch_ahead(const char *start, size_t bytes) {
    for (size_t at = 0; at < bytes; at += 64) __builtin_prefetch(start + at, 0, 2);
}

// Of 32-bit cells. Both sizes are multiples of 8, and the steps count cells.
static __attribute__((noinline, unused))
void transpose_cells(const void *from, int64_t from_step, void *to, int64_t to_step, int rows, int columns) {
    for (int row = 0; row < rows; row += 8)
        for (int column = 0; column < columns; column += 8) {
            __m256i in[8], out[8];
            UNROLLED(i, 8) in[i] = _mm256_loadu_si256((const __m256i *)((const int32_t *)from + (row + i) * from_step + column));
            transpose(in, out);
            UNROLLED(i, 8) _mm256_storeu_si256((__m256i *)((int32_t *)to + (column + i) * to_step + row), out[i]);
        }
}
