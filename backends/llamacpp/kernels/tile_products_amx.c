// Products for a batch with AMX, of any type of weights.
//
// AMX can multiply bytes too, but each part would then have to leave the tiles to be scaled. So
// weights are turned into bfloat16, once for a panel of tokens, and a whole row is summed in place.

#include "unpacking.h"

#ifndef CHUNK
#define CHUNK 16
#endif
#ifndef AHEAD
#define AHEAD 4096
#endif
#ifndef LOAD
#define LOAD _tile_stream_loadd
#endif
#ifndef FEWEST
#define FEWEST 17
#endif
enum { SIDE = 16, PAIRS = PART / 2, SUM_BYTES = STRIP * sizeof(float) };

// One part of a strip, as BF16 weights are packed. Each word has two neighbouring values of a row.
typedef Words Rows[PAIRS][VECTORS];
typedef struct { uint16_t values[PART]; } Token;

// GCC does not know that the tile instructions read memory.
INLINE void finish_stores(void) { __asm__ volatile("" ::: "memory"); }

// Byte `at` of each word becomes the float 32768 + byte.
INLINE Floats raised(Words quad, int at) {
    Bits order = in_each_quarter(_mm_slli_epi32(_mm_setr_epi32(at, 4 + at, 8 + at, 12 + at), 8));
    return (Floats)_mm512_mask_shuffle_epi8((Bits)_mm512_set1_ps(32768), 0x2222222222222222, (Bits)quad, order);
}

INLINE Words upper_halves(Floats first, Floats second) {
    return (Words)_mm512_mask_shuffle_epi8((Bits)second, 0x3333333333333333, (Bits)first, in_each_quarter(_mm_setr_epi32(0x0302, 0x0706, 0x0B0A, 0x0F0E)));
}

INLINE void convert_part(Rows rows, Numbers numbers, const Part *part, int v) {
    // Cutting a float short is cheaper than rounding it. This adds what that takes away on average.
    const float excess = 1 + 0.72f / 256;
    EACH(s, QUADS / numbers.span) {
        Floats scale = part->scales[s] * excess, offset = scale * -(32768.f + numbers.bias);
        if (numbers.has_offset) offset += part->offset * excess;
        ALL(i, 2 * numbers.span) {
            int pair = 2 * s * numbers.span + i, at = pair % 2 * 2;
            Words quad = part->quads[pair / 2];
            rows[pair][v] = upper_halves(raised(quad, at) * scale + offset, raised(quad, at + 1) * scale + offset);
        }
    }
}

INLINE void convert_as(enum ggml_type type, Rows *rows, int count, const uint8_t *block, const uint8_t *ahead) {
    int parts = FORMATS[type].parts;
    for (int first = 0; first < count; first += parts, block += packed_bytes(type, parts), ahead += packed_bytes(type, parts))
        for (int v = 0; v < VECTORS; v++) ALL(p, parts) {
            Part part;
            fetch_share(type, ahead, v, p);
            unpack(&part, type, block, v, p);
            convert_part(rows[first + p], FORMATS[type].numbers, &part, v);
        }
}

// BF16 weights are multiplied where they lie.
static const Rows *converted(enum ggml_type type, Rows *rows, int parts, const uint8_t *weights, const uint8_t *ahead) {
#define CONVERT(name, ...) case GGML_TYPE_##name: convert_as(GGML_TYPE_##name, rows, parts, weights, ahead); return rows;
    switch (type) { QUANTISED_FORMATS(CONVERT) default:; }
    for (size_t at = 0; at < parts * sizeof(Rows); at += LINE) {
        fetch(ahead + at);
        if (type == GGML_TYPE_F16)
            *(Words *)((char *)rows + at) = (Words)_mm512_cvtne2ps_pbh(from_halves(weights + at + 32), from_halves(weights + at));
    }
    return type == GGML_TYPE_F16 ? rows : (const Rows *)weights;
}

// Tiles 0 to 3 are the sums, 4 and 5 the tokens, and 6 and 7 the weights.
INLINE void multiply_group(bool is_double, bool is_first, const Rows *rows, int parts, const Token *tokens, int step, float (*totals)[STRIP]) {
    if (is_first) { _tile_zero(0); _tile_zero(1); }
    else { _tile_loadd(0, totals[0], SUM_BYTES); _tile_loadd(1, totals[0] + SIDE, SUM_BYTES); }
    if (is_double && is_first) { _tile_zero(2); _tile_zero(3); }
    else if (is_double) { _tile_loadd(2, totals[SIDE], SUM_BYTES); _tile_loadd(3, totals[SIDE] + SIDE, SUM_BYTES); }
    for (int p = 0; p < parts; p++, tokens += step) {
        LOAD(4, tokens, sizeof(Token));
        _tile_loadd(6, &rows[p][0][0], sizeof rows[p][0]);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, &rows[p][0][1], sizeof rows[p][0]);
        _tile_dpbf16ps(1, 4, 7);
        if (!is_double) continue;
        LOAD(5, tokens + SIDE, sizeof(Token));
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, totals[0], SUM_BYTES); _tile_stored(1, totals[0] + SIDE, SUM_BYTES);
    if (is_double) { _tile_stored(2, totals[SIDE], SUM_BYTES); _tile_stored(3, totals[SIDE] + SIDE, SUM_BYTES); }
}

static void multiply(const Product *product) {
    _Alignas(LINE) Rows room[CHUNK];
    int count = product->count;
    for (int first = 0; first < product->parts; first += CHUNK) {
        int parts = least(CHUNK, product->parts - first);
        const uint8_t *ahead = weights_at(product, packed_bytes(product->type, first + parts) + AHEAD);
        const Rows *rows = converted(product->type, room, parts, product->weights + packed_bytes(product->type, first), ahead);
        const Token *tokens = (const Token *)product->tokens + first * count;
        finish_stores();
        for (int t = 0; t < count; t += 2 * SIDE)
            if (count - t > SIDE) multiply_group(true, !first, rows, parts, tokens + t, count, product->totals + t);
            else multiply_group(false, !first, rows, parts, tokens + t, count, product->totals + t);
        finish_stores();
    }
}

static void prepare(void *parts, size_t step, const float *values, int count, enum ggml_type type) {
    for (int p = 0; p < count; p++, values += PART)
        *(Words *)(parts + p * step) = (Words)_mm512_cvtne2ps_pbh(_mm512_loadu_ps(values + SIDE), _mm512_loadu_ps(values));
}

static const Method tile_products = {256, 1 << 20, sizeof(Token), prepare, false, multiply};

static bool covers(const Tensor *node) { return is_product(node) && tokens_per_matrix(node) >= FEWEST; }

static size_t scratch(const Tensor *node, int threads) { return product_scratch(&tile_products, node, threads); }

static void run(const Thread *thread, Tensor *node) {
    static const struct { uint8_t palette, unused[15]; uint16_t bytes[16]; uint8_t rows[16]; } shapes =
        {1, {0}, {[0 ... 7] = LINE}, {[0 ... 7] = SIDE}};
    _tile_loadconfig(&shapes);
    compute_product(&tile_products, thread, node);
    _tile_release();
}

KERNEL(tile_products, GGML_OP_MUL_MAT, .types = QUANTISED_TYPES | FLOAT_TYPES, covers, scratch, run);
KERNEL(tile_products_by_expert, GGML_OP_MUL_MAT_ID, .types = QUANTISED_TYPES | FLOAT_TYPES, covers, scratch, run);
