// Products with Q4_K and Q6_K weights, of which a Q4_K_M file is made.
//
// Each lane of a vector is a row of weights. Sixteen rows are unpacked once for many tokens, and
// their products are summed in 16 bits for as long as they cannot overflow.

#include "k_blocks.h"
#include "k_vnni.h"
#include "table.h"

enum { ROWS = 2 * LANES, GROUP = 4, PANEL = 32, FEW_TOKENS = 2, AHEAD = 2 };

const char *(*stock_ggml_backend_buffer_name)(struct ggml_backend_buffer *);

// Adds one block of ROWS rows by `n` tokens to the totals. Each scale covers `span` quads, of
// which 16 bits can sum `run`.
INLINE void multiply(int n, int span, int run, const Lanes *lanes, const Token *tokens, __m256 totals[][2]) {
    __m256i sums[GROUP][2] = {0}, offsets[GROUP][2] = {0};
    for (int first = 0; first < BLOCK / 4; first += run) {
        __m256i shorts[GROUP][2];
        _Pragma("GCC unroll 8") for (int q = 0; q < run; q++) EACH(t, n) {
            __m256i quad = _mm256_set1_epi32(tokens[t].quads[first + q]);
            EACH(v, 2) {
                __m256i products = _mm256_maddubs_epi16(lanes[v].quads[first + q], quad);
                shorts[t][v] = q ? _mm256_add_epi16(shorts[t][v], products) : products;
                // Stops the compiler from reordering the sums, which it does into too many registers.
                __asm__("" : "+x"(shorts[t][v]));
            }
        }
        EACH(t, n) EACH(v, 2) sums[t][v] = add_products(sums[t][v], shorts[t][v], lanes[v].scales[first / span]);
    }
    for (int part = 0; part < 8; part++) EACH(t, n) EACH(v, 2)
        offsets[t][v] = add_products(offsets[t][v], lanes[v].offsets[part], _mm256_set1_epi32(tokens[t].sums[part]));
    EACH(t, n) EACH(v, 2) {
        __m256 whole = _mm256_cvtepi32_ps(sums[t][v]) * lanes[v].scale;
        totals[t][v] += (whole - _mm256_cvtepi32_ps(offsets[t][v]) * lanes[v].offset_scale) * tokens[t].scale;
    }
}

INLINE void multiply_all(int count, int span, int run, const Lanes *lanes, const Token *tokens, __m256 totals[][2]) {
    int t = 0;
    for (; t + GROUP <= count; t += GROUP) multiply(GROUP, span, run, lanes, tokens + t, totals + t);
    if (count & 2) multiply(2, span, run, lanes, tokens + t, totals + t);
    if (count & 1) multiply(1, span, run, lanes, tokens + count - 1, totals + count - 1);
}

static void multiply_rows(const Tensor *node, const Token *tokens, int64_t row, int64_t first, int count) {
    const Tensor *weights = node->src[0];
    const void *data = (char *)weights->data + row * weights->nb[1];
    int64_t blocks = weights->ne[0] / BLOCK;
    int is_q4 = weights->type == GGML_TYPE_Q4_K;
    __m256 totals[PANEL][2];
    Lanes lanes[2];
    memset(totals, 0, count * sizeof *totals);
    for (int64_t b = 0; b < blocks; b++) {
        const Token *panel = tokens + b * node->ne[1] + first;
        if (is_q4) EACH(v, 2) unpack_q4(lanes + v, (const Q4 *)data + v * blocks + b);
        else EACH(v, 2) unpack_q6(lanes + v, (const Q6 *)data + v * LANES * blocks + b, blocks);
        if (has_vnni()) multiply_all_vnni(count, is_q4, lanes, panel, totals);
        else if (is_q4) multiply_all(count, 8, 8, lanes, panel, totals);
        else multiply_all(count, 4, 2, lanes, panel, totals);
    }
    for (int t = 0; t < count; t++)
        memcpy((float *)((char *)node->data + (first + t) * node->nb[1]) + row, totals[t], sizeof *totals);
}

// One token by eight rows. Memory is the limit, so nothing is stored, and the fetching runs ahead.
static __m256 dot_q4(const Q4 *block, const Token *token, int64_t step, int64_t blocks) {
    __m256 total = {0};
    for (const Q4 *end = block + blocks; block < end; block++, token += step) {
        __m256i sum = {0}, offset = {0};
        for (int quarter = 0; quarter < 4; quarter++) {
            __m256i shorts[2][2] = {0}, scales, offsets;
            EACH(line, 5) __builtin_prefetch((const char *)(block + AHEAD) + 288 * quarter + 64 * line);
            EACH(turn, 4) EACH(side, 2) {
                __m256i nibbles = load(block->nibbles + 256 * quarter + 64 * turn + 32 * side);
                EACH(h, 2) {
                    int64_t eight;
                    memcpy(&eight, token->quads + 16 * quarter + 8 * h + 2 * turn, sizeof eight);
                    __m256i products = _mm256_maddubs_epi16(bits(nibbles, 4 * h, 15), _mm256_set1_epi64x(eight));
                    shorts[h][side] = _mm256_add_epi16(shorts[h][side], products);
                }
            }
            EACH(h, 2) {
                unpack_part(block->parts[2 * quarter + h], &scales, &offsets);
                __m256i rows = _mm256_permute4x64_epi64(_mm256_hadd_epi16(shorts[h][0], shorts[h][1]), 0xD8);
                sum = add_products(sum, rows, scales);
                offset = add_products(offset, offsets, _mm256_set1_epi32(token->sums[2 * quarter + h]));
            }
        }
        __m256 whole = _mm256_cvtepi32_ps(sum) * widen(block->scale);
        total += (whole - _mm256_cvtepi32_ps(offset) * widen(block->offset_scale)) * token->scale;
    }
    return total;
}

static float dot_q6(const Q6 *block, const Token *token, int64_t step, int64_t blocks) {
    __m256 total = {0};
    for (const Q6 *end = block + blocks; block < end; block++, token += step) {
        __m256i scales = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)block->scales));
        __m256i sum = _mm256_mullo_epi32(_mm256_madd_epi16(scales, load(token->sums)), _mm256_set1_epi32(-32));
        EACH(line, 4) __builtin_prefetch((const char *)(block + 5 * AHEAD) + 64 * line);
        EACH(half, 2) {
            __m256i eight = _mm256_permute2x128_si256(scales, scales, 0);
            if (half) eight = _mm256_permute2x128_si256(scales, scales, 0x11);
            EACH(i, 4) {
                __m256i values = q6_values(load(block->low + 64 * half + 32 * (i % 2)), load(block->high + 32 * half), i);
                __m256i two = _mm256_set_m128i(_mm_set1_epi16(0x0302 + 0x0404 * i), _mm_set1_epi16(0x0100 + 0x0404 * i));
                __m256i products = _mm256_maddubs_epi16(values, load(token->quads + 32 * half + 8 * i));
                sum = add_products(sum, products, _mm256_shuffle_epi8(eight, two));
            }
        }
        total += _mm256_cvtepi32_ps(sum) * (_cvtsh_ss(block->scale) * token->scale);
    }
    return sum_of(total);
}

static void dot_rows(const Tensor *node, const Token *token, int64_t row, int t) {
    const Tensor *weights = node->src[0];
    const void *data = (char *)weights->data + row * weights->nb[1];
    int64_t blocks = weights->ne[0] / BLOCK;
    float *output = (float *)((char *)node->data + t * node->nb[1]) + row;
    if (weights->type == GGML_TYPE_Q4_K)
        EACH(v, 2) _mm256_storeu_ps(output + v * LANES, dot_q4((const Q4 *)data + v * blocks, token, node->ne[1], blocks));
    else
        for (int r = 0; r < ROWS; r++) output[r] = dot_q6((const Q6 *)data + r * blocks, token, node->ne[1], blocks);
}

// A build for AMX also repacks weights, in a layout and a kind of buffer of its own.
static int is_repacked(const Tensor *weights) {
    return weights->extra && !weights->view_src
        && !strcmp(stock_ggml_backend_buffer_name(weights->buffer), "CPU_REPACK");
}

static bool is_covered(const Tensor *node) {
    if (node->op != GGML_OP_MUL_MAT || node->op_params[1]) return 0;
    const Tensor *weights = node->src[0], *inputs = node->src[1];
    int is_q4 = weights->type == GGML_TYPE_Q4_K && is_repacked(weights);
    int is_q6 = weights->type == GGML_TYPE_Q6_K && !weights->extra;
    return (is_q4 || (is_q6 && weights->nb[1] == weights->ne[0] / BLOCK * sizeof(Q6)))
        && weights->ne[1] % ROWS == 0 && node->ne[2] * node->ne[3] == 1
        && inputs->type == GGML_TYPE_F32 && inputs->nb[0] == sizeof(float);
}

static size_t scratch(const Tensor *node, int threads) {
    return node->src[1]->ne[1] * node->src[1]->ne[0] / BLOCK * sizeof(Token);
}

static void run(const Thread *thread, Tensor *node) {
    const Tensor *inputs = node->src[1];
    int64_t count = inputs->ne[1], blocks = inputs->ne[0] / BLOCK, groups = node->ne[0] / ROWS;
    Token *tokens = thread->scratch;
    for (int64_t i = share(thread, count * blocks, 0); i < share(thread, count * blocks, 1); i++)
        quantise(tokens + i, (float *)((char *)inputs->data + i % count * inputs->nb[1]) + i / count * BLOCK);
    stock_ggml_barrier(thread->pool);
    for (int64_t first = 0; first < count; first += PANEL)
        for (int64_t group = share(thread, groups, 0); group < share(thread, groups, 1); group++)
            if (count <= FEW_TOKENS) for (int t = 0; t < count; t++) dot_rows(node, tokens + t, group * ROWS, t);
            else multiply_rows(node, tokens, group * ROWS, first, least(PANEL, count - first));
}

KERNEL(products, GGML_OP_MUL_MAT, .types = TYPE(Q4_K) | TYPE(Q6_K), is_covered, scratch, run);
