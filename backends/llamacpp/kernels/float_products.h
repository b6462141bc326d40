// Products of F16 or BF16 weights and float32 tokens, for AVX2 and for AVX-512.
//
// For a batch, a chunk of a strip is widened once to a tile.

#include "lanes.h"

enum { PAIRS = PART / 2, CHUNK = 4, GROUP = LANES == 8 ? 6 : 8, FEW = 3 };

// Of vector `v` of a strip's rows.
INLINE void split(enum ggml_type type, const Bits *pair, int v, Floats *first, Floats *second) {
    const uint16_t *halves = (const uint16_t *)pair + v * LANES;
    if (type == GGML_TYPE_BF16) *first = (Floats)(pair[v] << 16), *second = (Floats)(pair[v] & 0xFFFF0000);
    else *first = from_halves(halves), *second = from_halves(halves + STRIP);
}

// Memory is the limit, so nothing is stored.
INLINE void multiply_few(enum ggml_type type, int n, const Product *product) {
    const float (*tokens)[n][PART] = product->tokens;
    const Bits *words = (const Bits *)product->weights;
    Floats totals[FEW][VECTORS] = {0}, first, second;
    Fetcher fetcher = fetcher_for(product);
    for (int p = 0; p < product->parts; p++)
        for (int pair = 0; pair < PAIRS; pair++, words += VECTORS) {
            keep_up(&fetcher, (const uint8_t *)(words + VECTORS) - product->weights);
            EACH(v, VECTORS) {
                split(type, words, v, &first, &second);
                EACH(t, n) totals[t][v] += first * tokens[p][t][2 * pair], totals[t][v] += second * tokens[p][t][2 * pair + 1];
            }
        }
    EACH(t, n) EACH(v, VECTORS) ((Floats *)product->totals[t])[v] = totals[t][v];
}

// A chunk of a strip. Each part of each group of tokens counts as `pace` bytes of it done.
typedef struct { Floats rows[CHUNK * PART][VECTORS]; int parts; Fetcher fetcher; size_t done, pace; } Tile;

INLINE void multiply_group(int n, Tile *tile, const float (*tokens)[PART], int step, float (*results)[STRIP]) {
    for (int first = 0; first < VECTORS; first += 2) {
        Floats totals[GROUP][2];
        UNROLLED(t, n) EACH(v, 2) totals[t][v] = ((Floats *)results[t])[first + v];
        for (int p = 0; p < tile->parts; p++) {
            keep_up(&tile->fetcher, tile->done += tile->pace);
            for (int k = 0; k < PART; k += 2)
                EACH(i, 2) UNROLLED(t, n) EACH(v, 2) totals[t][v] += tile->rows[p * PART + k + i][first + v] * tokens[p * step + t][k + i];
        }
        UNROLLED(t, n) EACH(v, 2) ((Floats *)results[t])[first + v] = totals[t][v];
    }
}

// The groups are of about one size, since a group of one or two would wait for its own sums.
static void multiply_tile(Tile *tile, const float (*tokens)[PART], int count, int groups, float (*totals)[STRIP]) {
    for (int t = 0, size; groups; t += size, groups--) {
        size = (count - t) / groups;
        UNROLLED(n, GROUP + 1) if (n >= GROUP / 2 && n == size) multiply_group(n, tile, tokens + t, count, totals + t);
    }
}

INLINE void multiply_as(enum ggml_type type, const Product *product) {
    int count = product->count, groups = (count + GROUP - 1) / GROUP;
    UNROLLED(n, FEW) if (count == n + 1) return multiply_few(type, n + 1, product);
    _Alignas(LINE) Tile tile;
    tile.pace = packed_bytes(type, 1) / (groups * VECTORS / 2);
    tile.fetcher = fetcher_for(product);
    memset(product->totals, 0, count * sizeof *product->totals);
    for (int first = 0; first < product->parts; first += CHUNK) {
        const Bits *words = (const Bits *)(product->weights + packed_bytes(type, first));
        tile.parts = least(CHUNK, product->parts - first);
        tile.done = packed_bytes(type, first);
        for (int k = 0; k < tile.parts * PART; k += 2, words += VECTORS)
            EACH(v, VECTORS) split(type, words, v, &tile.rows[k][v], &tile.rows[k + 1][v]);
        multiply_tile(&tile, (const float (*)[PART])product->tokens + first * count, count, groups, product->totals);
    }
}

static void multiply(const Product *product) {
    if (product->type == GGML_TYPE_F16) multiply_as(GGML_TYPE_F16, product);
    else multiply_as(GGML_TYPE_BF16, product);
}

static void prepare(void *parts, size_t step, const float *values, int count, enum ggml_type type) {
    for (int p = 0; p < count; p++) EACH(v, VECTORS) ((Floats *)(parts + p * step))[v] = ((const Floats *)values)[p * VECTORS + v];
}

static const Method float_products = {.panel = 96, .panel_bytes = 384 << 10, PART * sizeof(float), prepare, .multiply = multiply};
PRODUCT_KERNELS(float_products, FLOAT_TYPES, is_product);
