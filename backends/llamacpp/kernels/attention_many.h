// Attention for many rows, as in a prompt. Arithmetic is the limit.
//
// A tile of keys and values is turned into 16-bit cells once for hundreds of rows, so the cache's
// type hardly matters. Each lane of a vector is a row, so the softmax never sums across lanes.
// SIDE rows are a strip. Heads have a multiple of 8 numbers.

#pragma once
#include "attention_rows.h"
#include "cells.h"

enum { TILE = 128, STRIPS = 16, MOST_ROWS = STRIPS * SIDE };
// `Row.seen` has a byte for each tile: the number of its open columns, or this if the mask adds nothing to any.
enum { PLAIN = 255 };
// As integers, weights go up to two to this, at which TILE of them have a length under 32,767.
#define WEIGHT_BITS (IS_SCALED ? 12.f : 0.f)

typedef struct {
    float largest[SIDE], total[SIDE], units[SIDE];
    // Both have a row of SIDE for each cell or number of a head.
    Cell *queries;
    float *outputs;
} __attribute__((aligned(64))) Strip;

typedef struct {
    Strip strips[STRIPS];
    // The tile's columns up to the last that any row sees, and whether all those are seen.
    int count;
    bool is_whole, is_open[TILE];
    float key_units[TILE] __attribute__((aligned(64))), value_units[LARGEST_HEAD];
    Cell scores[TILE * SIDE], weights[TILE / 2 * SIDE], sums[SIDE * SIDE];
    float bias[TILE * SIDE], staged[SIDE * LARGEST_HEAD];
    // A row for each key, and a row for each number of a value.
    Cell keys[TILE * LARGEST_HEAD / 2], values[LARGEST_HEAD * TILE / 2];
    Cell queries[MOST_ROWS * LARGEST_HEAD / 2];
    float outputs[MOST_ROWS * LARGEST_HEAD];
} Workspace;

INLINE int padded(int size) { return GGML_PAD(size, SIDE); }
INLINE int seen_in(const Row *row, int start) { return row->seen ? row->seen[start / TILE] : row->mask ? TILE : PLAIN; }

// 32 numbers of a key or a value, with zeros beyond its end. A null `row` is all zeros.
static __attribute__((noinline)) void read_block(const Cache *cache, const char *row, int block, float *to) {
    if (!row || 32 * block + 32 > cache->size) {
        char rest[32 * sizeof(float)] = {0};
        if (row) memcpy(rest, row + bytes_of(cache->type, 32 * block), bytes_of(cache->type, cache->size % 32));
        EACH(i, SPAN) FLOATS(to + LANES * i) = cache->type == GGML_TYPE_F16 ? fetched(GGML_TYPE_F16, rest, 0, i) : FLOATS(rest + 4 * LANES * i);
    }
    else if (cache->type == GGML_TYPE_F16) EACH(i, SPAN) FLOATS(to + LANES * i) = fetched(GGML_TYPE_F16, row, block, i);
    else if (cache->type == GGML_TYPE_F32) EACH(i, SPAN) FLOATS(to + LANES * i) = fetched(GGML_TYPE_F32, row, block, i);
    else EACH(i, SPAN) FLOATS(to + LANES * i) = fetched(GGML_TYPE_Q8_0, row, block, i);
}

// `count` blocks from `first`, which are written to `to` unless they are floats already.
INLINE const float *blocks_of(const Cache *cache, const char *row, int first, int count, float *to) {
    if (row && cache->type == GGML_TYPE_F32 && cache->size % 32 == 0) return (const float *)row + 32 * first;
    for (int block = 0; block < count; block++) read_block(cache, row, first + block, to + 32 * block);
    return to;
}

static void begin_strip(Workspace *w, Strip *strip, const Head *head, const Row *rows, int count) {
    int size = padded(head->keys.size);
    Cache queries = {.type = GGML_TYPE_F32, .size = head->keys.size};
    // Lanes beyond the last row have queries of zeros.
    EACH(i, SPAN) FLOATS(strip->units + LANES * i) = FLOATS(strip->largest + LANES * i) = FLOATS(strip->total + LANES * i) = all(1);
    memset(w->keys + count * size / 2, 0, (SIDE - count) * size / 2 * sizeof(Cell));
    for (int r = 0; r < count; r++) {
        const float *query = blocks_of(&queries, (const char *)rows[r].query, 0, size / 32, w->staged);
        strip->units[r] = narrow(query, size, w->keys + r * size / 2) * score_factor(head);
        strip->largest[r] = rows[r].largest, strip->total[r] = rows[r].total;
    }
    transpose_cells(w->keys, size / 2, strip->queries, SIDE, SIDE, size / 2);
    memset(strip->outputs, 0, padded(head->values.size) * SIDE * sizeof(float));
}

static void end_strip(Workspace *w, const Strip *strip, int size, Row *rows, int count) {
    transpose_cells(strip->outputs, SIDE, w->staged, size, size, GGML_PAD(count, 8));
    for (int r = 0; r < count; r++) {
        memcpy(rows[r].output, w->staged + r * size, size * sizeof(float));
        rows[r].largest = strip->largest[r], rows[r].total = strip->total[r];
    }
}

// A column that no row sees may hold anything, and so is not read.
static void find_open(Workspace *w, const Head *head, const Row *rows, int count, int start) {
    int width = least(TILE, head->columns - start), seen = 0;
    uint64_t open[TILE / 64] = {0};
    for (int r = 0; r < count && seen < TILE; r++) {
        if ((r && rows[r].mask == rows[r - 1].mask) || !(seen = seen_in(rows + r, start))) continue;
        for (int at = 0; at < width; at += 64)
            open[at / 64] |= open_columns(seen < TILE ? rows[r].mask + start + at : NULL, least(64, width - at));
    }
    int found = w->count = 0;
    memset(w->is_open, 0, TILE);
    for (int k = 0; k < width; k++)
        if ((w->is_open[k] = open[k / 64] >> k % 64 & 1 && place_of(head, start + k) >= 0)) w->count = k + 1, found++;
    w->is_whole = found == w->count;
}

static void pack_keys(Workspace *w, const Head *head, int start) {
    const Cache *keys = &head->keys, *values = &head->values;
    int size = padded(keys->size);
    for (int k = 0; k < w->count; k++) {
        const char *key = w->is_open[k] ? keys->data + place_of(head, start + k) * keys->step : NULL;
        w->key_units[k] = narrow(blocks_of(keys, key, 0, size / 32, w->staged), size, w->keys + k * size / 2);
        if (start + TILE + k >= head->columns) continue;
        int next = place_of(head, start + TILE + k);
        fetch_ahead(keys->data + next * keys->step, bytes_of(keys->type, keys->size));
        fetch_ahead(values->data + next * values->step, bytes_of(values->type, values->size));
    }
}

static void pack_values(Workspace *w, const Head *head, int start) {
    const Cache *values = &head->values;
    static const float zeros[SIDE];
    const float *numbers[TILE];
    int count = padded(w->count);
    for (int block = 0; block < padded(values->size) / 32; block++) {
        Floats squares[SPAN] = {0};
        for (int k = 0; k < count; k++) {
            numbers[k] = !w->is_open[k] ? zeros
                : blocks_of(values, values->data + place_of(head, start + k) * values->step, block, 1, w->staged + k * SIDE);
            EACH(i, SPAN) squares[i] += FLOATS(numbers[k] + LANES * i) * FLOATS(numbers[k] + LANES * i);
        }
        EACH(i, SPAN) {
            Floats unit = FLOATS(w->value_units + 32 * block + LANES * i) = unit_for(squares[i]), factor = 1 / unit;
            for (int k = 0; k < count; k += 2)
                INTS(w->weights + k / 2 * SIDE + LANES * i) = paired(FLOATS(numbers[k] + LANES * i) * factor, FLOATS(numbers[k + 1] + LANES * i) * factor);
        }
        transpose_cells(w->weights, SIDE, w->values + block * SIDE * TILE / 2, TILE / 2, count / 2, SIDE);
    }
}

static void read_mask(Workspace *w, const Row *rows, int count, int start) {
    uint16_t entries[TILE] = {0};
    for (int r = 0; r < SIDE; r++) {
        if (r < count && rows[r].mask) memcpy(entries, rows[r].mask + start, w->count * sizeof *entries);
        for (int k = 0; k < w->count; k += LANES) FLOATS(w->staged + r * TILE + k) = from_halves(entries + k);
    }
    transpose_cells(w->staged, TILE, w->bias, SIDE, SIDE, GGML_PAD(w->count, 8));
    for (int k = 0; !w->is_whole && k < w->count; k++)
        if (!w->is_open[k]) EACH(i, SPAN) FLOATS(w->bias + k * SIDE + LANES * i) = all(-INFINITY);
}

// Turns the tile's products into weights. Each row's largest is 1, so that integers keep their precision. Its
// earlier outputs are then to be multiplied by `shrink`, and this tile's by `gain`.
INLINE void weigh_tile(Workspace *w, Strip *strip, float cap, bool is_masked, Floats *shrink, Floats *gain) {
    int count = w->count;
    bool is_plain = !cap && !is_masked;
    Floats most[SPAN], sums[SPAN], units[SPAN];
    EACH(i, SPAN) most[i] = all(-INFINITY), sums[i] = all(0), units[i] = FLOATS(strip->units + LANES * i);
    for (int k = 0; k < count; k++) EACH(i, SPAN) {
        Cell *at = w->scores + k * SIDE + LANES * i;
        Floats score = sums_at(at) * (IS_SCALED ? w->key_units[k] : 1);
        if (!is_plain) score *= units[i];
        if (cap) score = capped(score, cap);
        if (is_masked) score = biased(score, FLOATS(w->bias + k * SIDE + LANES * i));
        if (IS_SCALED || !is_plain) FLOATS(at) = score;
        most[i] = larger(score, most[i]);
    }
    EACH(i, SPAN) {
        if (!is_plain) units[i] = all(1);
        if (count % 2) FLOATS(w->scores + count * SIDE + LANES * i) = all(-INFINITY);
        most[i] = larger(all(LOWEST_SCORE), most[i] * units[i]) - WEIGHT_BITS;
    }
    for (int k = 0; k < count; k += 2) EACH(i, SPAN) {
        Floats two[2];
        EACH(j, 2) two[j] = power_of_two(FLOATS(w->scores + (k + j) * SIDE + LANES * i) * units[i] - most[i]);
        INTS(w->weights + k / 2 * SIDE + LANES * i) = paired(two[0], two[1]);
        sums[i] += two[0] + two[1];
    }
    memset(w->weights + (count + 1) / 2 * SIDE, 0, (padded(count) - count) / 2 * SIDE * sizeof(Cell));
    EACH(i, SPAN) {
        Floats before = FLOATS(strip->largest + LANES * i), largest = larger(before, most[i]);
        shrink[i] = power_of_two(before - largest), gain[i] = power_of_two(most[i] - largest);
        FLOATS(strip->largest + LANES * i) = largest;
        FLOATS(strip->total + LANES * i) = FLOATS(strip->total + LANES * i) * shrink[i] + sums[i] * gain[i];
    }
}

static void attend_tile(Workspace *w, Strip *strip, const Head *head, const Row *rows, int count, int start) {
    int depth = padded(head->keys.size) / 2, any = 0, is_masked = !w->is_whole;
    for (int r = 0; r < count; r++) any |= seen_in(rows + r, start), is_masked |= seen_in(rows + r, start) != PLAIN;
    if (!any) return;
    for (int k = 0; k < w->count; k += SIDE)
        multiply_cells(false, w->keys + k * depth, depth, least(SIDE, w->count - k), strip->queries, depth, w->scores + k * SIDE, NULL, 0);
    Floats shrink[SPAN], gain[SPAN];
    if (is_masked) read_mask(w, rows, count, start);
    if (head->cap || is_masked) weigh_tile(w, strip, head->cap, is_masked, shrink, gain);
    else weigh_tile(w, strip, 0, false, shrink, gain);
    depth = (IS_SCALED ? w->count + 1 : padded(w->count)) / 2;
    for (int first = 0; first < head->values.size; first += SIDE) {
        int numbers = least(SIDE, head->values.size - first);
        multiply_cells(false, w->values + first * TILE / 2, TILE / 2, numbers, w->weights, depth, w->sums, NULL, 0);
        for (int n = 0; n < numbers; n++) EACH(i, SPAN) {
            float *output = strip->outputs + (first + n) * SIDE + LANES * i;
            Floats own = sums_at(w->sums + n * SIDE + LANES * i) * (IS_SCALED ? w->value_units[first + n] : 1);
            FLOATS(output) = FLOATS(output) * shrink[i] + own * gain[i];
        }
    }
}

// For up to MOST_ROWS rows, between `begin_products` and `end_products`. The scale must be positive.
static void attend_many(Workspace *w, const Head *head, Row *rows, int count) {
    for (int r = 0; r < count; r += SIDE) {
        Strip *strip = w->strips + r / SIDE;
        strip->queries = w->queries + r * padded(head->keys.size) / 2;
        strip->outputs = w->outputs + r * padded(head->values.size);
        begin_strip(w, strip, head, rows + r, least(SIDE, count - r));
    }
    for (int start = 0; start < head->columns; start += TILE) {
        find_open(w, head, rows, count, start);
        if (!w->count) continue;
        pack_keys(w, head, start);
        pack_values(w, head, start);
        for (int r = 0; r < count; r += SIDE) attend_tile(w, w->strips + r / SIDE, head, rows + r, least(SIDE, count - r), start);
    }
    for (int r = 0; r < count; r += SIDE) end_strip(w, w->strips + r / SIDE, head->values.size, rows + r, least(SIDE, count - r));
}
