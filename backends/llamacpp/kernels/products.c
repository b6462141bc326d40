// Products of Q8_0 weights and activations.
//
// For a batch, ggml sums across the lanes of a vector, and so scales every 32 products. Here each
// lane is a token, and one scaling serves 256. For a few tokens, memory is the limit, and the gain
// is from reading several rows at once and fetching ahead.

#include "q8_blocks.h"
#include "q8_vnni.h"

enum { PAIRS = BLOCK / 2, LANES = 8, TOGETHER = 2 };

// One block of eight tokens. Each vector has two neighbouring values of every token.
typedef struct { __m256i pairs[PAIRS]; __m256 scales; } Lanes;
// One block of a row of weights, widened to 16 bits.
typedef struct { int32_t pairs[PAIRS]; float scale; } Wide;

bool (*stock_llamafile_sgemm)(const Thread *, int64_t, int64_t, int64_t, const void *, int64_t,
                              const void *, int64_t, void *, int64_t, int, int, int);

INLINE __m256i widened(const int8_t *values) {
    return _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)values));
}

// Lanes beyond the last token repeat it, and their results are dropped.
static void lay_out(Lanes *lanes, const Block *tokens, int64_t step, int count, int depth) {
    for (int b = 0; b < depth; b++) {
        __m256i halves[2][LANES];
        for (int t = 0; t < LANES; t++) {
            const Block *block = tokens + least(t, count - 1) * step + b;
            EACH(h, 2) halves[h][t] = widened(block->values + h * PAIRS);
            lanes[b].scales[t] = _cvtsh_ss(block->scale);
        }
        EACH(h, 2) transpose(halves[h], lanes[b].pairs + h * LANES);
    }
}

static void widen_rows(Wide wide[][ROWS], const Block *weights, int64_t step, int depth) {
    for (int b = 0; b < depth; b++) EACH(r, ROWS) {
        const Block *block = weights + r * step + b;
        EACH(h, 2) _mm256_storeu_si256((__m256i *)wide[b][r].pairs + h, widened(block->values + h * PAIRS));
        wide[b][r].scale = _cvtsh_ss(block->scale);
    }
}

// Adds the products of ROWS rows with up to `vectors` times eight tokens to the output.
INLINE void multiply(int vectors, Wide wide[][ROWS], Lanes lanes[][DEPTH], int depth, int tokens,
                     float *output, int64_t step, const Block *next, int64_t next_step) {
    __m256 totals[2][ROWS] = {0};
    for (int b = 0; b < depth; b++) {
        __m256i sums[2][ROWS] = {0};
        EACH(r, ROWS) __builtin_prefetch(next + r * next_step + b);
        _Pragma("GCC unroll 2") for (int p = 0; p < PAIRS; p++) EACH(r, ROWS) {
            __m256i pair = _mm256_set1_epi32(wide[b][r].pairs[p]);
            EACH(v, vectors) {
                sums[v][r] = _mm256_add_epi32(sums[v][r], _mm256_madd_epi16(pair, lanes[v][b].pairs[p]));
                // Stops the compiler from reordering the sums, which it does into too many registers.
                __asm__("" : "+x"(sums[v][r]));
            }
        }
        EACH(r, ROWS) EACH(v, vectors)
            totals[v][r] += _mm256_cvtepi32_ps(sums[v][r]) * (lanes[v][b].scales * wide[b][r].scale);
    }
    float results[2][ROWS][LANES];
    memcpy(results, totals, sizeof results);
    for (int t = 0; t < tokens; t++) EACH(r, ROWS) output[t * step + r] += results[t / LANES][r][t % LANES];
}

static void multiply_panel(Product p, int64_t rows, int tokens, int depth) {
    static __thread Lanes panel[PANEL / LANES][DEPTH];
    Lanes (*lanes)[DEPTH] = panel;
    Wide wide[DEPTH][ROWS];
    for (int t = 0; t < tokens; t += LANES)
        lay_out(lanes[t / LANES], p.tokens + t * p.token_step, p.token_step, tokens - t, depth);
    for (int64_t row = 0; row < rows; row += ROWS) {
        const Block *weights = p.weights + row * p.weight_step, *next = weights + ROWS * p.weight_step;
        widen_rows(wide, weights, p.weight_step, depth);
        for (int t = 0; t < tokens; t += 2 * LANES) {
            int count = least(2 * LANES, tokens - t);
            float *output = p.output + t * p.output_step + row;
            if (count > LANES) multiply(2, wide, lanes + t / LANES, depth, count, output, p.output_step, next, p.weight_step);
            else multiply(1, wide, lanes + t / LANES, depth, count, output, p.output_step, next, p.weight_step);
        }
    }
}

static void multiply_batch(Product p, int64_t rows, int64_t tokens, int64_t blocks) {
    for (int64_t t = 0; t < tokens; t++) memset(p.output + t * p.output_step, 0, rows * sizeof(float));
    for (int64_t t = 0; t < tokens; t += PANEL)
        for (int64_t b = 0; b < blocks; b += DEPTH) {
            Product part = p;
            part.weights += b, part.tokens += t * p.token_step + b, part.output += t * p.output_step;
            (has_vnni() ? multiply_panel_vnni : multiply_panel)(part, rows, least(PANEL, tokens - t), least(DEPTH, blocks - b));
        }
}

// `n` tokens by ROWS rows, which are loaded once for them all.
INLINE void dot(int n, Product p, int64_t blocks) {
    __m256 totals[TOGETHER][ROWS] = {0};
    int64_t step = p.weight_step;
    for (int64_t b = 0; b < blocks; b++) {
        const Block *first = p.weights + b, *token = p.tokens + b;
        __m128i halves = _mm_setr_epi16(first->scale, first[step].scale, first[2 * step].scale, first[3 * step].scale, 0, 0, 0, 0);
        __m128 scales[TOGETHER];
        EACH(t, n) scales[t] = _mm_cvtph_ps(halves) * _cvtsh_ss(token[t * p.token_step].scale);
        // The rows after these, in the order in which they lie in memory.
        EACH(line, 3) __builtin_prefetch((const char *)(p.weights + 2 * ROWS * step + ROWS * b) + 64 * line);
        EACH(r, ROWS) {
            // The instruction takes one side unsigned, so that side's signs move to the other.
            __m256i own = _mm256_loadu_si256((const __m256i *)first[r * step].values), sizes = _mm256_abs_epi8(own);
            EACH(t, n) {
                __m256i values = _mm256_loadu_si256((const __m256i *)token[t * p.token_step].values);
                __m256i twos = _mm256_maddubs_epi16(sizes, _mm256_sign_epi8(values, own));
                totals[t][r] += _mm256_cvtepi32_ps(_mm256_madd_epi16(twos, _mm256_set1_epi16(1))) * scales[t][r];
            }
        }
    }
    EACH(t, n) _mm_storeu_ps(p.output + t * p.output_step, four_sums(totals[t]));
}

static void multiply_few(Product p, int64_t rows, int64_t tokens, int64_t blocks) {
    for (int64_t row = 0; row < rows; row += ROWS)
        for (int64_t t = 0; t < tokens; t += TOGETHER) {
            Product part = p;
            part.weights += row * p.weight_step, part.tokens += t * p.token_step, part.output += t * p.output_step + row;
            if (t + TOGETHER <= tokens) dot(TOGETHER, part, blocks);
            else dot(1, part, blocks);
        }
}

// ggml's name and arguments. Every thread calls it, and takes its share of the rows.
bool llamafile_sgemm(const Thread *thread, int64_t rows, int64_t tokens, int64_t blocks,
                     const void *a, int64_t a_step, const void *b, int64_t b_step,
                     void *c, int64_t c_step, int a_type, int b_type, int c_type) {
    bool is_covered = a_type == GGML_TYPE_Q8_0 && b_type == GGML_TYPE_Q8_0 && c_type == GGML_TYPE_F32;
    if (!hearthgate_switch || !is_covered || rows % ROWS)
        return stock_llamafile_sgemm(thread, rows, tokens, blocks, a, a_step, b, b_step, c, c_step, a_type, b_type, c_type);
    int64_t first = share(thread, rows / ROWS, 0) * ROWS, end = share(thread, rows / ROWS, 1) * ROWS;
    Product own = {(const Block *)a + first * a_step, b, (float *)c + first, a_step, b_step, c_step};
    // A batch is cheaper with VNNI, so it pays from fewer tokens.
    int few = has_vnni() ? 4 : 6;
    (tokens > few ? multiply_batch : multiply_few)(own, end - first, tokens, blocks);
    return true;
}
