// Products of quantised weights and tokens of bytes, for AVX2 and for AVX-512 VNNI.
//
// For a batch, a chunk of a strip is unpacked once to a tile, which is the same for every type.
// For one token memory is the limit, so nothing is stored.

#include "quantising.h"
#include "unpacking.h"

enum { CHUNK = 8, GROUP = LANES == 8 ? 4 : 6 };

// Adds the products of `width` vectors of rows and `n` tokens, over one part, to the totals.
INLINE void multiply_part(Numbers numbers, int width, int n, const Part *rows, const Token *tokens, Floats totals[][2]) {
    EACH(s, QUADS / numbers.span) {
        Raw sums[GROUP][2] = {0};
#ifdef __AVX512F__
        UNROLLED(t, n) EACH(v, width) sums[t][v] = (Raw)repeated(numbers.bias ? tokens[t].starts[s] : 0);
        UNROLLED(q, numbers.span) UNROLLED(t, n) EACH(v, width) {
            int at = s * numbers.span + q;
            sums[t][v] = _mm512_dpbusd_epi32(sums[t][v], (Raw)rows[v].quads[at], (Raw)repeated(tokens[t].quads[at]));
        }
#else
        EACH(r, numbers.span / numbers.run) {
            int run = s * numbers.span / numbers.run + r;
            Raw shorts[GROUP][2];
            UNROLLED(t, n) EACH(v, width) shorts[t][v] = (Raw)repeated(numbers.bias ? tokens[t].starts[run] : 0);
            UNROLLED(q, numbers.run) UNROLLED(t, n) EACH(v, width) {
                int at = run * numbers.run + q;
                Raw products = _mm256_maddubs_epi16((Raw)rows[v].quads[at], (Raw)repeated(tokens[t].quads[at]));
                shorts[t][v] = _mm256_add_epi16(shorts[t][v], products);
                // Stops the compiler from reordering the sums, which it does into too many registers.
                __asm__("" : "+x"(shorts[t][v]));
            }
            UNROLLED(t, n) EACH(v, width)
                sums[t][v] = _mm256_add_epi32(sums[t][v], _mm256_madd_epi16(shorts[t][v], _mm256_set1_epi16(1)));
        }
#endif
        UNROLLED(t, n) EACH(v, width) {
            totals[t][v] += to_floats((Bits)sums[t][v]) * (rows[v].scales[s] * tokens[t].scale);
            if (numbers.has_offset) totals[t][v] += rows[v].offset * tokens[t].sum;
        }
    }
}

INLINE void multiply_one(enum ggml_type type, const Product *product) {
    int parts = FORMATS[type].parts;
    const Token *token = product->tokens;
    Floats totals[VECTORS][2] = {0};
    Fetcher fetcher = fetcher_for(product);
    size_t block = packed_bytes(type, parts);
    for (size_t at = 0; at < product->bytes; at += block, token += parts)
        for (int v = 0; v < VECTORS; v++) UNROLLED(p, parts) {
            Part part;
            if (p % 2 == 0) keep_up(&fetcher, at + block / VECTORS * v + block / VECTORS * least(p + 2, parts) / parts);
            unpack(&part, type, product->weights + at, v, p);
            multiply_part(FORMATS[type].numbers, 1, 1, &part, token + p, totals + v);
        }
    EACH(v, VECTORS) ((Floats *)product->totals)[v] = totals[v][0];
}

// A chunk of a strip. Each part of each group of tokens counts as `pace` bytes of it done.
typedef struct { Part rows[CHUNK][VECTORS]; int parts; Fetcher fetcher; size_t done, pace; } Tile;

INLINE void fill_tile(enum ggml_type type, Tile *tile, const uint8_t *block) {
    int parts = FORMATS[type].parts;
    for (int first = 0; first < tile->parts; first += parts, block += packed_bytes(type, parts))
        for (int v = 0; v < VECTORS; v++) UNROLLED(p, parts) unpack(&tile->rows[first + p][v], type, block, v, p);
}

INLINE void multiply_group(Numbers numbers, int n, Tile *tile, const Token *tokens, int step, float (*results)[STRIP]) {
    for (int first = 0; first < VECTORS; first += 2) {
        Floats totals[GROUP][2];
        UNROLLED(t, n) EACH(v, 2) totals[t][v] = ((Floats *)results[t])[first + v];
        for (int p = 0; p < tile->parts; p++) {
            keep_up(&tile->fetcher, tile->done += tile->pace);
            multiply_part(numbers, 2, n, tile->rows[p] + first, tokens + p * step, totals);
        }
        UNROLLED(t, n) EACH(v, 2) ((Floats *)results[t])[first + v] = totals[t][v];
    }
}

INLINE void multiply_groups(Numbers numbers, Tile *tile, const Token *tokens, int count, float (*totals)[STRIP]) {
    int t = 0;
    for (; t + GROUP <= count; t += GROUP) multiply_group(numbers, GROUP, tile, tokens + t, count, totals + t);
    for (; t + 2 <= count; t += 2) multiply_group(numbers, 2, tile, tokens + t, count, totals + t);
    if (t < count) multiply_group(numbers, 1, tile, tokens + t, count, totals + t);
}

// Types that differ only in their bias and reach share a kernel.
static void multiply_tile(Numbers numbers, Tile *tile, const Token *tokens, int count, float (*totals)[STRIP]) {
#define LIKE(name) multiply_groups(FORMATS[GGML_TYPE_##name].numbers, tile, tokens, count, totals)
    if (numbers.has_offset) LIKE(Q4_K);
    else if (numbers.span == 4) LIKE(Q6_K);
    else if (numbers.run == 8 || LANES > 8) LIKE(Q4_0);
    else if (numbers.run == 4) LIKE(IQ4_NL);
    else LIKE(Q8_0);
}

INLINE void multiply_as(enum ggml_type type, const Product *product) {
    if (product->count == 1) return multiply_one(type, product);
    _Alignas(LINE) Tile tile;
    int count = product->count, groups = count / GROUP + (count % GROUP + 1) / 2;
    tile.pace = packed_bytes(type, CHUNK) / (groups * CHUNK * VECTORS / 2);
    tile.fetcher = fetcher_for(product);
    memset(product->totals, 0, count * sizeof *product->totals);
    for (int first = 0; first < product->parts; first += CHUNK) {
        tile.parts = least(CHUNK, product->parts - first);
        tile.done = packed_bytes(type, first);
        fill_tile(type, &tile, product->weights + packed_bytes(type, first));
        multiply_tile(FORMATS[type].numbers, &tile, (const Token *)product->tokens + first * count, count, product->totals);
    }
}

static void multiply(const Product *product) {
#define MULTIPLY(name, ...) case GGML_TYPE_##name: return multiply_as(GGML_TYPE_##name, product);
    switch (product->type) { QUANTISED_FORMATS(MULTIPLY) default:; }
}

static void prepare(void *parts, size_t step, const float *values, int count, enum ggml_type type) {
#define PREPARE(name, ...) case GGML_TYPE_##name: \
    for (int p = 0; p < count; p++) quantise(parts + p * step, values + p * PART, FORMATS[GGML_TYPE_##name].numbers); \
    return;
    switch (type) { QUANTISED_FORMATS(PREPARE) default:; }
}

static const Method byte_products = {.panel = 64, .panel_bytes = 256 << 10, sizeof(Token), prepare, .shares_preparing = true, multiply};
PRODUCT_KERNELS(byte_products, QUANTISED_TYPES, is_product);
