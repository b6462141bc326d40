// Q4_K and Q6_K products for a batch, with AVX-512 VNNI. One vector holds all sixteen rows.

#include "k_blocks.h"
#include "vnni.h"

#define BOTH(field) join((__m256i)lanes[0].field, (__m256i)lanes[1].field)

// Adds one block of the rows by `n` tokens to the totals. Each scale covers `span` quads.
VNNI INLINE void multiply_vnni(int n, int span, const Lanes *lanes, const Token *tokens, __m256 totals[][2]) {
    __m512i sums[8] = {0}, offsets[8] = {0};
    for (int first = 0; first < BLOCK / 4; first += span) {
        __m512i parts[8] = {0};
        ALL(q, span) {
            __m512i quads = BOTH(quads[first + q]);
            ALL(t, n) parts[t] = _mm512_dpbusd_epi32(parts[t], quads, _mm512_set1_epi32(tokens[t].quads[first + q]));
        }
        __m512i scales = _mm512_srai_epi32(BOTH(scales[first / span]), 16);
        ALL(t, n) sums[t] = _mm512_add_epi32(sums[t], _mm512_mullo_epi32(parts[t], scales));
    }
    for (int part = 0; part < 8; part++) ALL(t, n)
        offsets[t] = _mm512_dpwssd_epi32(offsets[t], BOTH(offsets[part]), _mm512_set1_epi32(tokens[t].sums[part]));
    ALL(t, n) {
        __m512 whole = _mm512_cvtepi32_ps(sums[t]) * (__m512)BOTH(scale);
        whole -= _mm512_cvtepi32_ps(offsets[t]) * (__m512)BOTH(offset_scale);
        _mm512_storeu_ps(totals[t], _mm512_loadu_ps(totals[t]) + whole * tokens[t].scale);
    }
}

VNNI INLINE void multiply_groups(int count, int span, const Lanes *lanes, const Token *tokens, __m256 totals[][2]) {
    int t = 0;
    for (; t + 8 <= count; t += 8) multiply_vnni(8, span, lanes, tokens + t, totals + t);
    if (count & 4) multiply_vnni(4, span, lanes, tokens + t, totals + t), t += 4;
    if (count & 2) multiply_vnni(2, span, lanes, tokens + t, totals + t), t += 2;
    if (count & 1) multiply_vnni(1, span, lanes, tokens + t, totals + t);
}

VNNI static void multiply_all_vnni(int count, int is_q4, const Lanes *lanes, const Token *tokens, __m256 totals[][2]) {
    if (is_q4) multiply_groups(count, 8, lanes, tokens, totals);
    else multiply_groups(count, 4, lanes, tokens, totals);
}
