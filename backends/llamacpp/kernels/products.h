// What the matrix products share: the layout of packed weights, and a method of multiplying them.
//
// Weights are packed in strips of 32 rows. Each block of a strip has the bytes of ggml's 32 blocks,
// transposed: first the 16-bit scales of every row, and then each 32-bit word of every row. So in
// any vector that is loaded, a lane is a row, and no product has to be summed across lanes.

#pragma once
#include "table.h"

// A part is the run of 32 values that most types give one scale.
enum { STRIP = 32, PART = 32, QUADS = PART / 4, LINE = 64 };

// How a type's whole numbers, which are unpacked to unsigned bytes, are multiplied.
typedef struct {
    // A weight is scale * (byte - bias) + offset, where `reach` bounds the size of byte - bias.
    int bias, reach, has_offset;
    // The quads of values under one scale, and how many of them AVX2 sums in 16 bits.
    int span, run;
} Numbers;

typedef struct {
    // Of one of ggml's blocks. Its scales are `small_bytes` at `small_at`, and the rest is words.
    int parts, bytes, small_at, small_bytes;
    Numbers numbers;
} Format;

// A new type needs a line here, and a case in unpacking.h.
#define QUANTISED_FORMATS(F) \
    F(Q4_0, 1, 18, 0, 2, {8, 8, 0, 8, 8}) \
    F(Q4_1, 1, 20, 0, 4, {0, 15, 1, 8, 8}) \
    F(Q5_0, 1, 22, 0, 2, {16, 16, 0, 8, 8}) \
    F(Q5_1, 1, 24, 0, 4, {0, 31, 1, 8, 8}) \
    F(Q8_0, 1, 34, 0, 2, {128, 128, 0, 8, 2}) \
    F(Q3_K, 8, 110, 108, 2, {4, 4, 0, 4, 4}) \
    F(Q4_K, 8, 144, 0, 4, {0, 15, 1, 8, 8}) \
    F(Q5_K, 8, 176, 0, 4, {0, 31, 1, 8, 8}) \
    F(Q6_K, 8, 210, 208, 2, {32, 32, 0, 4, 4}) \
    F(IQ4_NL, 1, 18, 0, 2, {128, 127, 0, 8, 4}) \
    F(IQ4_XS, 8, 136, 0, 4, {128, 127, 0, 8, 4}) \
    F(MXFP4, 1, 17, 0, 1, {12, 12, 0, 8, 8})
#define FLOAT_FORMATS(F) F(F16, 1, 64, 0, 0, {0}) F(BF16, 1, 64, 0, 0, {0})

#define TYPE_BIT(name, ...) | TYPE(name)
#define QUANTISED_TYPES (0 QUANTISED_FORMATS(TYPE_BIT))
#define FLOAT_TYPES (0 FLOAT_FORMATS(TYPE_BIT))

#define FORMAT_ROW(name, ...) [GGML_TYPE_##name] = {__VA_ARGS__},
static const Format FORMATS[GGML_TYPE_COUNT] = {QUANTISED_FORMATS(FORMAT_ROW) FLOAT_FORMATS(FORMAT_ROW)};

// The bytes of a strip's first `parts`.
INLINE size_t packed_bytes(enum ggml_type type, int64_t parts) {
    return parts / FORMATS[type].parts * FORMATS[type].bytes * STRIP;
}

// Some parts of one strip, by a panel of tokens.
typedef struct {
    enum ggml_type type;
    int parts, count;
    // `next` is what this thread will read after the `bytes` of `weights`, if anything.
    const uint8_t *weights, *next;
    size_t bytes;
    // By part, and then by token.
    const void *tokens;
    // The results, by token. There is room for `count` rounded up to 32, here and in `tokens`.
    float (*totals)[STRIP];
} Product;

typedef struct {
    // The most tokens in a panel, and the most bytes of it that are kept in the cache at once.
    int panel, panel_bytes;
    // Of one token's part, once it is prepared.
    int part_bytes;
    // Writes the parts `step` bytes apart.
    void (*prepare)(void *parts, size_t step, const float *values, int count, enum ggml_type type);
    // Whether that costs enough to be done once for all threads and experts, and then copied.
    bool shares_preparing;
    void (*multiply)(const Product *product);
} Method;

// Fetches the next weights to the second-level cache while these are multiplied. A core reads
// memory a third faster from eight places than from one.
typedef struct { const uint8_t *start; size_t stream, fetched; } Fetcher;
enum { STREAMS = 8 };

INLINE Fetcher fetcher_for(const Product *product) {
    return (Fetcher){product->next, product->bytes / STREAMS, product->next ? 0 : SIZE_MAX};
}

// Keeps up with the `bytes` of these weights that are done, or about to be.
INLINE void keep_up(Fetcher *fetcher, size_t bytes) {
    for (; fetcher->fetched < bytes / STREAMS; fetcher->fetched += LINE)
        _Pragma("GCC unroll 8") for (int i = 0; i < STREAMS; i++)
            __builtin_prefetch(fetcher->start + fetcher->fetched + i * fetcher->stream, 0, 2);
}

// In packing.c. It takes `bytes` of each of `rows`, and fills the strip and its last block with zeros.
void pack_strip(enum ggml_type type, uint8_t *packed, const uint8_t *plain, size_t step, int rows, size_t bytes);
// In weight_buffer.c.
bool is_packed(const Tensor *weights);

// In products.c.
bool is_product(const Tensor *node);
int64_t tokens_per_matrix(const Tensor *node);
size_t product_scratch(const Method *method, const Tensor *node, int threads);
void compute_product(const Method *method, const Thread *thread, Tensor *node);

// The table's rows for a method, with and without experts.
#define PRODUCT_KERNELS(method, its_types, its_covers) \
    static size_t scratch(const Tensor *node, int threads) { return product_scratch(&method, node, threads); } \
    static void run(const Thread *thread, Tensor *node) { compute_product(&method, thread, node); } \
    KERNEL(method, GGML_OP_MUL_MAT, .types = its_types, its_covers, scratch, run); \
    KERNEL(method##_by_expert, GGML_OP_MUL_MAT_ID, .types = its_types, its_covers, scratch, run)
