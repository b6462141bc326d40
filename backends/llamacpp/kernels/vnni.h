// What the kernels for AVX-512 VNNI share. They are always built, and chosen as they run.

#include "shared.h"

#define VNNI __attribute__((target("avx512f,avx512vnni")))
#define ALL(i, n) _Pragma("GCC unroll 8") for (int i = 0; i < (n); i++)

INLINE int has_vnni(void) { return hearthgate_instructions > 1; }

VNNI INLINE __m512i join(__m256i low, __m256i high) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}
