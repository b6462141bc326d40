// Products for a batch with AMX, of any type of weights.
//
// AMX can multiply bytes too, but each part would then have to leave the tiles to be scaled. So
// weights are turned into bfloat16, once for a panel of tokens, and a whole row is summed in place.

#include "unpacking.h"

enum { CHUNK = 16, LAG = 2 };
enum { SIDE = 16, PAIRS = PART / 2, SUM_BYTES = STRIP * sizeof(float) };

// One part of a strip, as BF16 weights are packed. Each word has two neighbouring values of a row.
typedef Bits Rows[PAIRS][VECTORS];
typedef struct { uint16_t values[PART]; } Token;

// GCC does not know that the tile instructions read memory.
INLINE void finish_stores(void) { __asm__ volatile("" ::: "memory"); }

// Byte `at` of each word becomes the float 32768 + byte.
INLINE Floats raised(Bits quad, int at) {
    Raw order = in_every_16_bytes(_mm_slli_epi32(_mm_setr_epi32(at, 4 + at, 8 + at, 12 + at), 8));
    return (Floats)_mm512_mask_shuffle_epi8((Raw)_mm512_set1_ps(32768), 0x2222222222222222, (Raw)quad, order);
}

INLINE Bits upper_halves(Floats first, Floats second) {
    return (Bits)_mm512_mask_shuffle_epi8((Raw)second, 0x3333333333333333, (Raw)first, in_every_16_bytes(_mm_setr_epi32(0x0302, 0x0706, 0x0B0A, 0x0F0E)));
}

INLINE void convert_part(Rows rows, Numbers numbers, const Part *part, int v) {
    // Cutting a float short is cheaper than rounding it. This adds what that takes away on average.
    const float excess = 1 + 0.72f / 256;
    EACH(s, QUADS / numbers.span) {
        Floats scale = part->scales[s] * excess, offset = scale * -(32768.f + numbers.bias);
        if (numbers.has_offset) offset += part->offset * excess;
        UNROLLED(i, 2 * numbers.span) {
            int pair = 2 * s * numbers.span + i, at = pair % 2 * 2;
            Bits quad = part->quads[pair / 2];
            rows[pair][v] = upper_halves(raised(quad, at) * scale + offset, raised(quad, at + 1) * scale + offset);
        }
    }
}

// Tiles 0 to 3 are the sums of up to 32 tokens, 4 and 5 their values, and 6 and 7 the weights.
INLINE void multiply_part(const Rows rows, const Token *tokens, int count) {
    finish_stores();
    _tile_stream_loadd(4, tokens, sizeof(Token));
    _tile_loadd(6, &rows[0][0], sizeof rows[0]);
    _tile_loadd(7, &rows[0][1], sizeof rows[0]);
    if (count > SIDE) _tile_stream_loadd(5, tokens + SIDE, sizeof(Token));
    _tile_dpbf16ps(0, 4, 6);
    _tile_dpbf16ps(1, 4, 7);
    if (count <= SIDE) return;
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
}

INLINE void clear_sums(void) { _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3); }

#define EACH_SUM(move, totals, count) { \
    finish_stores(); \
    move(0, (totals)[0], SUM_BYTES); move(1, (totals)[0] + SIDE, SUM_BYTES); \
    if ((count) > SIDE) { move(2, (totals)[SIDE], SUM_BYTES); move(3, (totals)[SIDE] + SIDE, SUM_BYTES); } \
    finish_stores(); }

// A chunk of a strip. BF16 weights are multiplied where they lie, and have no use for the room.
typedef struct { Rows room[CHUNK]; const Rows *rows; const Token *tokens; int parts, count; Fetcher fetcher; size_t done; } Chunk;

// The tiles multiply the first 32 tokens while the vector units convert, a few parts ahead of them.
INLINE void follow(const Chunk *chunk, int p) {
    if (p >= LAG) multiply_part(chunk->rows[p - LAG], chunk->tokens + (p - LAG) * chunk->count, chunk->count);
}

INLINE void convert_as(enum ggml_type type, Chunk *chunk, const uint8_t *block) {
    int parts = FORMATS[type].parts;
    for (int first = 0; first < chunk->parts; first += parts, block += packed_bytes(type, parts))
        UNROLLED(p, parts) {
            for (int v = 0; v < VECTORS; v++) {
                Part part;
                keep_up(&chunk->fetcher, chunk->done += packed_bytes(type, parts) / (parts * VECTORS));
                unpack(&part, type, block, v, p);
                convert_part(chunk->room[first + p], FORMATS[type].numbers, &part, v);
            }
            follow(chunk, first + p);
        }
}

static void convert(enum ggml_type type, Chunk *chunk, const uint8_t *weights) {
    chunk->rows = type == GGML_TYPE_BF16 ? (const Rows *)weights : chunk->room;
#define CONVERT(name, ...) case GGML_TYPE_##name: return convert_as(GGML_TYPE_##name, chunk, weights);
    switch (type) { QUANTISED_FORMATS(CONVERT) default:; }
    Bits in_turn = (Bits){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (SIDE << 16);
    for (int p = 0; p < chunk->parts; follow(chunk, p++))
        for (int pair = 0; pair < PAIRS; pair++, weights += 2 * LINE) EACH(v, VECTORS) {
            keep_up(&chunk->fetcher, chunk->done += LINE);
            if (type == GGML_TYPE_BF16) continue;
            Raw apart = (Raw)_mm512_cvtne2ps_pbh(from_halves(weights + LINE + 32 * v), from_halves(weights + 32 * v));
            chunk->room[p][pair][v] = (Bits)_mm512_permutexvar_epi16((Raw)in_turn, apart);
        }
}

static void multiply(const Product *product) {
    _Alignas(LINE) Chunk chunk;
    int count = chunk.count = product->count;
    chunk.fetcher = fetcher_for(product), chunk.done = 0;
    // The sums of a few tokens stay in the tiles for the whole row.
    bool stays = count <= 2 * SIDE;
    for (int first = 0; first < product->parts; first += CHUNK) {
        chunk.parts = least(CHUNK, product->parts - first), chunk.tokens = (const Token *)product->tokens + first * count;
        for (int t = 0; t < count; t += 2 * SIDE) {
            if (!first) clear_sums();
            else if (!stays) EACH_SUM(_tile_loadd, product->totals + t, count - t);
            if (!t) convert(product->type, &chunk, product->weights + chunk.done);
            for (int p = t ? 0 : chunk.parts - least(LAG, chunk.parts); p < chunk.parts; p++)
                multiply_part(chunk.rows[p], chunk.tokens + p * count + t, count - t);
            if (!stays || first + CHUNK >= product->parts) EACH_SUM(_tile_stored, product->totals + t, count - t);
        }
    }
}

static void prepare(void *parts, size_t step, const float *values, int count, enum ggml_type type) {
    for (int p = 0; p < count; p++, values += PART)
        *(Bits *)(parts + p * step) = (Bits)_mm512_cvtne2ps_pbh(_mm512_loadu_ps(values + SIDE), _mm512_loadu_ps(values));
}

static const Method tile_products = {.panel = 256, .panel_bytes = 1 << 20, sizeof(Token), prepare, .multiply = multiply};

// With fewer tokens, the vector units alone are quicker.
static bool covers(const Tensor *node) {
    // A language model is run at F16 for its exact logprobs, and bfloat16 has three bits fewer.
    if (node->src[0]->type == GGML_TYPE_F16 && is_packed(node->src[0])) return false;
    return is_product(node) && tokens_per_matrix(node) >= (FLOAT_TYPES >> node->src[0]->type & 1 ? 5 : 13);
}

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
