// What the products add to vectors.h. Each lane is a row of weights.

#pragma once
#include "products.h"
#include "vectors.h"

enum { VECTORS = STRIP / LANES };

INLINE Floats to_floats(Bits words) { return floats_of((Ints)words); }
INLINE Bits repeated(uint32_t word) { return (Bits)WIDE(set1_epi32)(word); }

#ifdef __AVX512F__
INLINE Bits words_of_shorts(const void *at) { return (Bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256(at)); }
INLINE Bits words_of_bytes(const void *at) { return (Bits)_mm512_cvtepu8_epi32(_mm_loadu_si128(at)); }
INLINE Raw in_every_16_bytes(__m128i bytes) { return _mm512_broadcast_i32x4(bytes); }
#else
INLINE Bits words_of_shorts(const void *at) { return (Bits)_mm256_cvtepu16_epi32(_mm_loadu_si128(at)); }
INLINE Bits words_of_bytes(const void *at) { return (Bits)_mm256_cvtepu8_epi32(_mm_loadl_epi64(at)); }
INLINE Raw in_every_16_bytes(__m128i bytes) { return _mm256_broadcastsi128_si256(bytes); }
#endif
