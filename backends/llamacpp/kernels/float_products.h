// Products of F16 or BF16 weights and float32 tokens, for AVX2 and for AVX-512.
//
// For a batch, a chunk of a strip is widened once to a tile.

#include "lanes.h"

enum { PAIRS = PART / 2, CHUNK = 4, GROUP = LANES == 8 ? 6 : 12, FEW = LANES == 8 ? 3 : 4 };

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
    for (int p = 0; p < product->parts; p++) {
        const uint8_t *ahead = weights_at(product, packed_bytes(type, p) + AHEAD);
        for (int pair = 0; pair < PAIRS; pair++, words += VECTORS) {
            EACH(line, 2) fetch(ahead + (2 * pair + line) * LINE);
            EACH(v, VECTORS) {
                split(type, words, v, &first, &second);
                EACH(t, n) totals[t][v] += first * tokens[p][t][2 * pair], totals[t][v] += second * tokens[p][t][2 * pair + 1];
            }
        }
    }
    EACH(t, n) EACH(v, VECTORS) ((Floats *)product->totals[t])[v] = totals[t][v];
}

// A chunk of a strip, and the weights that are fetched while it is multiplied.
typedef struct { Floats rows[CHUNK * PART][VECTORS]; int parts; const uint8_t *ahead; size_t pace; } Tile;

INLINE void multiply_group(int n, Tile *tile, const float (*tokens)[PART], int step, float (*results)[STRIP]) {
    const uint8_t *ahead = tile->ahead;
    size_t pace = tile->pace;
    for (int first = 0; first < VECTORS; first += 2) {
        Floats totals[GROUP][2];
        UNROLLED(t, n) EACH(v, 2) totals[t][v] = ((Floats *)results[t])[first + v];
        for (int p = 0; p < tile->parts; p++)
            for (int k = 0; k < PART; k += 2) {
                EACH(line, LANES / 8) fetch(ahead), ahead += pace;
                EACH(i, 2) UNROLLED(t, n) EACH(v, 2) totals[t][v] += tile->rows[p * PART + k + i][first + v] * tokens[p * step + t][k + i];
            }
        UNROLLED(t, n) EACH(v, 2) ((Floats *)results[t])[first + v] = totals[t][v];
    }
    tile->ahead = ahead;
}

static void multiply_tile(Tile *tile, const float (*tokens)[PART], int count, float (*totals)[STRIP]) {
    int t = 0;
    for (; t + GROUP <= count; t += GROUP) multiply_group(GROUP, tile, tokens + t, count, totals + t);
    for (; t + 4 <= count; t += 4) multiply_group(4, tile, tokens + t, count, totals + t);
    if (t + 3 == count) multiply_group(3, tile, tokens + t, count, totals + t);
    if (t + 2 == count) multiply_group(2, tile, tokens + t, count, totals + t);
    if (t + 1 == count) multiply_group(1, tile, tokens + t, count, totals + t);
}

INLINE void multiply_as(enum ggml_type type, const Product *product) {
    int count = product->count, groups = count / GROUP + (count % GROUP + 3) / 4;
    UNROLLED(n, FEW) if (count == n + 1) return multiply_few(type, n + 1, product);
    _Alignas(LINE) Tile tile;
    tile.pace = LINE / groups;
    memset(product->totals, 0, count * sizeof *product->totals);
    for (int first = 0; first < product->parts; first += CHUNK) {
        const Bits *words = (const Bits *)(product->weights + packed_bytes(type, first));
        tile.parts = least(CHUNK, product->parts - first);
        tile.ahead = weights_at(product, packed_bytes(type, first + tile.parts) + AHEAD);
        for (int k = 0; k < tile.parts * PART; k += 2, words += VECTORS)
            EACH(v, VECTORS) split(type, words, v, &tile.rows[k][v], &tile.rows[k + 1][v]);
        multiply_tile(&tile, (const float (*)[PART])product->tokens + first * count, count, product->totals);
    }
}

static void multiply(const Product *product) {
    if (product->type == GGML_TYPE_F16) multiply_as(GGML_TYPE_F16, product);
    else multiply_as(GGML_TYPE_BF16, product);
}

static void prepare(void *parts, size_t step, const float *values, int count, enum ggml_type type) {
    for (int p = 0; p < count; p++) EACH(v, VECTORS) ((Floats *)(parts + p * step))[v] = ((const Floats *)values)[p * VECTORS + v];
}

static const Method float_products = {96, 3 << 17, PART * sizeof(float), prepare, false, multiply};
PRODUCT_KERNELS(float_products, FLOAT_TYPES, is_product);
