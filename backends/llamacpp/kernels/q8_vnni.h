// Q8_0 products for a batch, with AVX-512 VNNI. Each of a vector's sixteen lanes is a token.
//
// The instruction takes one side unsigned, so each weight is raised by 128, and each sum starts
// from what that adds, negated.

#include "q8_blocks.h"
#include "vnni.h"

enum { SIXTEEN = 16, QUADS = BLOCK / 4 };

typedef struct { __m512i quads[QUADS], start; __m512 scales; } Sixteen;
typedef struct { int32_t quads[QUADS]; float scale; } Raised;

// Lanes beyond the last token repeat it, and their results are dropped.
VNNI static void lay_out_sixteen(Sixteen *out, const Block *tokens, int64_t step, int count, int depth) {
    for (int b = 0; b < depth; b++) {
        __m256i values[SIXTEEN], quads[SIXTEEN];
        __m512i added = {0};
        for (int t = 0; t < SIXTEEN; t++) {
            const Block *block = tokens + least(t, count - 1) * step + b;
            values[t] = _mm256_loadu_si256((const __m256i *)block->values);
            out[b].scales[t] = _cvtsh_ss(block->scale);
        }
        EACH(h, 2) transpose(values + h * QUADS, quads + h * QUADS);
        ALL(q, QUADS) {
            out[b].quads[q] = join(quads[q], quads[QUADS + q]);
            added = _mm512_dpbusd_epi32(added, _mm512_set1_epi8(-128), out[b].quads[q]);
        }
        out[b].start = _mm512_sub_epi32(_mm512_setzero_si512(), added);
    }
}

INLINE void raise_rows(Raised raised[][ROWS], const Block *weights, int64_t step, int depth) {
    for (int b = 0; b < depth; b++) EACH(r, ROWS) {
        const Block *block = weights + r * step + b;
        __m256i values = _mm256_loadu_si256((const __m256i *)block->values);
        _mm256_storeu_si256((__m256i *)raised[b][r].quads, values ^ _mm256_set1_epi8(-128));
        raised[b][r].scale = _cvtsh_ss(block->scale);
    }
}

// Adds the products of ROWS rows with up to `vectors` times sixteen tokens to the output.
VNNI INLINE void multiply_vnni(int vectors, Raised raised[][ROWS], Sixteen panel[][DEPTH], int depth,
                               int tokens, float *output, int64_t step, const Block *next, int64_t next_step) {
    __m512 totals[2][ROWS] = {0};
    for (int b = 0; b < depth; b++) {
        __m512i sums[2][ROWS];
        EACH(r, ROWS) __builtin_prefetch(next + r * next_step + b);
        EACH(r, ROWS) EACH(v, vectors) sums[v][r] = panel[v][b].start;
        ALL(q, QUADS) EACH(r, ROWS) EACH(v, vectors)
            sums[v][r] = _mm512_dpbusd_epi32(sums[v][r], _mm512_set1_epi32(raised[b][r].quads[q]), panel[v][b].quads[q]);
        EACH(r, ROWS) EACH(v, vectors)
            totals[v][r] += _mm512_cvtepi32_ps(sums[v][r]) * (panel[v][b].scales * raised[b][r].scale);
    }
    float results[2][ROWS][SIXTEEN];
    EACH(r, ROWS) EACH(v, vectors) _mm512_storeu_ps(results[v][r], totals[v][r]);
    for (int t = 0; t < tokens; t++) EACH(r, ROWS) output[t * step + r] += results[t / SIXTEEN][r][t % SIXTEEN];
}

VNNI static void multiply_panel_vnni(Product p, int64_t rows, int tokens, int depth) {
    static __thread Sixteen kept[PANEL / SIXTEEN][DEPTH];
    Sixteen (*panel)[DEPTH] = kept;
    Raised raised[DEPTH][ROWS];
    for (int t = 0; t < tokens; t += SIXTEEN)
        lay_out_sixteen(panel[t / SIXTEEN], p.tokens + t * p.token_step, p.token_step, tokens - t, depth);
    for (int64_t row = 0; row < rows; row += ROWS) {
        const Block *weights = p.weights + row * p.weight_step, *next = weights + ROWS * p.weight_step;
        raise_rows(raised, weights, p.weight_step, depth);
        for (int t = 0; t < tokens; t += 2 * SIXTEEN) {
            int count = least(2 * SIXTEEN, tokens - t);
            float *output = p.output + t * p.output_step + row;
            if (count > SIXTEEN) multiply_vnni(2, raised, panel + t / SIXTEEN, depth, count, output, p.output_step, next, p.weight_step);
            else multiply_vnni(1, raised, panel + t / SIXTEEN, depth, count, output, p.output_step, next, p.weight_step);
        }
    }
}
