// Vectors of the widest kind that a file is compiled for. Each lane is a row of weights.

#pragma once
#include "products.h"

#ifdef __AVX512F__
enum { LANES = 16 };
typedef __m512i Bits;
#define WIDE(name) _mm512_##name
#else
enum { LANES = 8 };
typedef __m256i Bits;
#define WIDE(name) _mm256_##name
#endif
enum { VECTORS = STRIP / LANES };

#define VECTOR(element, bytes) element __attribute__((vector_size(bytes * LANES), aligned(1), may_alias))
typedef VECTOR(uint32_t, 4) Words;
typedef VECTOR(int32_t, 4) Integers;
typedef VECTOR(float, 4) Floats;
#define ALL(i, n) _Pragma("GCC unroll 16") for (int i = 0; i < (n); i++)

INLINE Floats to_floats(Words words) { return __builtin_convertvector((Integers)words, Floats); }
INLINE Words repeated(uint32_t word) { return (Words)WIDE(set1_epi32)(word); }

// Each of these reads one number for each lane.
#ifdef __AVX512F__
INLINE Floats from_halves(const void *at) { return _mm512_cvtph_ps(_mm256_loadu_si256(at)); }
INLINE Words from_shorts(const void *at) { return (Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(at)); }
INLINE Words from_bytes(const void *at) { return (Words)_mm512_cvtepu8_epi32(_mm_loadu_si128(at)); }
INLINE Bits in_each_quarter(__m128i bytes) { return _mm512_broadcast_i32x4(bytes); }
#else
INLINE Floats from_halves(const void *at) { return widen(at); }
INLINE Words from_shorts(const void *at) { return (Words)_mm256_cvtepu16_epi32(_mm_loadu_si128(at)); }
INLINE Words from_bytes(const void *at) { return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(at)); }
INLINE Bits in_each_quarter(__m128i bytes) { return _mm256_broadcastsi128_si256(bytes); }
#endif
