// What both ways of attending work on. Scores are kept as powers of two, which saves a product.

#pragma once
#include "vectors.h"

enum { LARGEST_HEAD = 576, HALF_MINUS_INFINITY = 0xFC00 };

// Finite, so that subtracting it from a hidden score gives no NaN.
#define LOWEST_SCORE -1e30f

// The keys or the values of one head.
typedef struct {
    const char *data;
    size_t step;
    enum ggml_type type;
    int size;
} Cache;

typedef struct {
    Cache keys, values;
    // Each column's place in the cache, or a negative number. If null, columns are places.
    const int32_t *places;
    int columns;
    // With a cap, a score is cap * tanh(scale * product).
    float scale, cap;
} Head;

// One head of one token, with its softmax so far.
typedef struct {
    const float *query;
    // Added to the scores, in float16. May be null.
    const uint16_t *mask;
    // A summary of the mask, for attention_many.h. May be null.
    const uint8_t *seen;
    float *output;
    float largest, total;
} Row;

typedef struct { uint16_t scale; int8_t values[32]; } Quantised;

INLINE int place_of(const Head *head, int column) { return head->places ? head->places[column] : column; }

INLINE size_t bytes_of(enum ggml_type type, int size) {
    return type == GGML_TYPE_Q8_0 ? size / 32 * sizeof(Quantised) : size * (type == GGML_TYPE_F16 ? 2 : 4);
}

// One vector of the 32 numbers that start at `block` times 32.
INLINE Floats fetched(enum ggml_type type, const char *row, int block, int vector) {
    const char *start = row + block * bytes_of(type, 32);
    if (type == GGML_TYPE_F32) return FLOATS(start + 4 * LANES * vector);
    if (type == GGML_TYPE_F16) return from_halves(start + 2 * LANES * vector);
    const Quantised *quantised = (const Quantised *)start;
    return from_bytes(quantised->values + LANES * vector) * all_of_half(quantised->scale);
}

// A bit for each of up to 64 columns that the mask leaves open.
INLINE uint64_t open_columns(const uint16_t *mask, int width) {
    uint64_t hidden = width < 64 ? ~0ull << width : 0;
    int at = 0;
    for (; mask && at + 16 <= width; at += 16) {
        __m256i entries = _mm256_loadu_si256((const __m256i *)(mask + at));
        __m256i same = _mm256_cmpeq_epi16(entries, _mm256_set1_epi16((short)HALF_MINUS_INFINITY));
        __m128i low = _mm256_castsi256_si128(same), high = _mm256_extracti128_si256(same, 1);
        hidden |= (uint64_t)_mm_movemask_epi8(_mm_packs_epi16(low, high)) << at;
    }
    for (; mask && at < width; at++) hidden |= (uint64_t)(mask[at] == HALF_MINUS_INFINITY) << at;
    return ~hidden;
}

// What a product of a query and a key is multiplied by, before `capped`.
INLINE float score_factor(const Head *head) { return head->scale * (head->cap ? 2 : (float)M_LOG2E); }

INLINE Floats capped(Floats scores, float cap) { return (2 * logistic(scores) - 1) * (cap * (float)M_LOG2E); }

// A hidden key stays hidden even if its score is NaN.
INLINE Floats biased(Floats scores, Floats bias) { return chosen(bias == -INFINITY, bias, scores + bias * (float)M_LOG2E); }

// Divides the output by the sum of its weights, and tells whether it is all numbers.
static inline bool finish_row(const Row *row, int size) {
    float share = row->total == 0 ? 0 : 1 / row->total;
    __m256 sum = {0};
    for (float *at = row->output; at < row->output + size; at += 8) {
        _mm256_storeu_ps(at, _mm256_loadu_ps(at) * share);
        sum += _mm256_loadu_ps(at);
    }
    return isfinite(sum_of(sum));
}
