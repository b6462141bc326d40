// Attention for a few rows, as when replies are being written. Memory is the limit.
//
// A group of rows shares the loading of each key, and takes only the keys that one of them sees.
// The cache is read as it is stored, and fetched ahead. Heads have a multiple of 32 numbers.

#pragma once
#include "attention_rows.h"

enum { RUN = 64, GROUP = LANES == 16 ? 4 : 3, PER_BLOCK = 32 / LANES };

#ifdef __AVX512F__
#define attend_few attend_few_avx512
#endif

// Takes `count` rows of each of `head_count` heads through every `stride`th run of columns, from run `first`.
// `sharing` rows in turn belong to one token.
void attend_few(const Head *heads, int head_count, Row *rows, int count, int sharing, int first, int stride);

// AMX has nothing to add, and uses what was compiled for AVX-512.
#ifndef __AMX_TILE__

// The visible keys among RUN columns.
typedef struct {
    int count;
    int columns[RUN], places[RUN + 4];
} Keys;

// What to fetch while each key or value is used: `bytes` at `start`, then `step` further on.
typedef struct { const char *start; size_t step, bytes; } Ahead;

static void find_keys(Keys *keys, const Head *head, int start, uint64_t open) {
    int count = 0;
    for (; open; open &= open - 1) {
        keys->columns[count] = start + __builtin_ctzll(open);
        keys->places[count] = place_of(head, keys->columns[count]);
        count += keys->places[count] >= 0;
    }
    // Keys are scored four at a time.
    for (int extra = count; extra % 4; extra++) keys->places[extra] = keys->places[0];
    keys->count = count;
}

INLINE void score(int n, enum ggml_type type, const Row *rows, const Cache *cache, const Keys *keys,
                  Ahead ahead, float scores[][RUN]) {
    for (int first = 0; first < keys->count; first += 4) {
        Floats sums[GROUP][4];
        const char *key[4];
        EACH(k, 4) {
            EACH(r, n) sums[r][k] = all(0);
            key[k] = cache->data + keys->places[first + k] * cache->step;
            fetch_ahead(ahead.start + (first + k) * ahead.step, ahead.bytes);
        }
        for (int block = 0; block < cache->size / 32; block++)
            EACH(k, 4) EACH(i, PER_BLOCK) {
                Floats part = fetched(type, key[k], block, i);
                EACH(r, n) sums[r][k] += part * FLOATS(rows[r].query + 32 * block + LANES * i);
            }
        EACH(r, n) _mm_storeu_ps(scores[r] + first, four_totals(sums[r]));
    }
}

// Turns scores into weights, and returns the factor by which the row's earlier weights shrink.
static float weigh(Row *row, const Head *head, const Keys *keys, float *scores) {
    uint16_t gathered[RUN];
    const uint16_t *mask = gathered;
    if (keys->count == RUN && row->mask) mask = row->mask + keys->columns[0];
    else {
        for (int k = 0; k < keys->count; k++) gathered[k] = row->mask ? row->mask[keys->columns[k]] : 0;
        for (int k = keys->count; k % LANES; k++) gathered[k] = HALF_MINUS_INFINITY;
    }
    Floats most = all(row->largest), sum = {0};
    for (int k = 0; k < keys->count; k += LANES) {
        Floats own = FLOATS(scores + k) * score_factor(head);
        FLOATS(scores + k) = biased(head->cap ? capped(own, head->cap) : own, from_halves(mask + k));
        most = larger(FLOATS(scores + k), most);
    }
    float largest = maximum(most), shrink = power_of_two(all(row->largest - largest))[0];
    for (int k = 0; k < keys->count; k += LANES) sum += FLOATS(scores + k) = power_of_two(FLOATS(scores + k) - largest);
    row->largest = largest;
    row->total = row->total * shrink + total_of(sum);
    return shrink;
}

INLINE void mix(int n, enum ggml_type type, const Row *rows, const Cache *cache, const Keys *keys,
                Ahead ahead, float weights[][RUN], const float *shrink) {
    int blocks = cache->size / 32, count = keys->count;
    // Each pass over the values fetches its part of the next ones.
    int lines = (ahead.bytes + 63) / 64, part = ahead.step == ahead.bytes ? ahead.bytes / blocks : 0;
    for (int block = 0; block < blocks; block++) {
        Floats sums[GROUP][PER_BLOCK];
        const char *next = ahead.start + (part ? block * RUN * part : 64 * least(block, lines - 1));
        EACH(r, n) EACH(i, PER_BLOCK) sums[r][i] = FLOATS(rows[r].output + 32 * block + LANES * i) * shrink[r];
        for (int k = 0; k < count; k++, next += part ? part : ahead.step) {
            __builtin_prefetch(next, 0, 2);
            EACH(i, PER_BLOCK) {
                Floats value = fetched(type, cache->data + keys->places[k] * cache->step, block, i);
                EACH(r, n) sums[r][i] += value * weights[r][k];
            }
        }
        EACH(r, n) EACH(i, PER_BLOCK) FLOATS(rows[r].output + 32 * block + LANES * i) = sums[r][i];
    }
}

INLINE void attend_group(int n, Row *rows, const Head *head, const Keys *keys, const Ahead *ahead) {
    float weights[GROUP][RUN] __attribute__((aligned(64))), shrink[GROUP];
    if (head->keys.type == GGML_TYPE_F16) score(n, GGML_TYPE_F16, rows, &head->keys, keys, ahead[0], weights);
    else score(n, GGML_TYPE_Q8_0, rows, &head->keys, keys, ahead[0], weights);
    EACH(r, n) shrink[r] = weigh(rows + r, head, keys, weights[r]);
    if (head->values.type == GGML_TYPE_F16) mix(n, GGML_TYPE_F16, rows, &head->values, keys, ahead[1], weights, shrink);
    else mix(n, GGML_TYPE_Q8_0, rows, &head->values, keys, ahead[1], weights, shrink);
}

// The heads of a token lie together. So if all are read, each fetches a part of the next run in the order of memory.
INLINE Ahead ahead_of(const Cache *first, int head, int heads, int place) {
    size_t bytes = bytes_of(first->type, first->size);
    bool is_whole = heads * bytes == first->step;
    return (Ahead){first->data + place * first->step + head * bytes * (is_whole ? RUN : 1), is_whole ? bytes : first->step, bytes};
}

void attend_few(const Head *heads, int head_count, Row *rows, int count, int sharing, int first, int stride) {
    // Where it can, a group stays within one token, whose heads see the same keys.
    int group = sharing % GROUP == 0 || sharing == 1 ? GROUP : sharing % 3 == 0 ? 3 : sharing % 2 ? GROUP : 2;
    Keys keys;
    for (int start = first * RUN; start < heads->columns; start += stride * RUN) {
        int width = least(RUN, heads->columns - start), next = place_of(heads, least(start + stride * RUN, heads->columns - 1));
        uint64_t found = 0;
        for (int h = 0; h < head_count; h++)
            for (int r = 0; r < count; r += group) {
                int n = least(group, count - r);
                Row *own = rows + h * count + r;
                uint64_t open = 0;
                for (int i = 0; i < n; i++)
                    if (!i || own[i].mask != own[i - 1].mask) open |= open_columns(own[i].mask ? own[i].mask + start : NULL, width);
                if (!open) continue;
                if (open != found) find_keys(&keys, heads, start, found = open);
                Ahead ahead[2] = {ahead_of(&heads->keys, h, head_count, next), ahead_of(&heads->values, h, head_count, next)};
                if (r) ahead[0].bytes = ahead[1].step = 0;
                if (n == 1) attend_group(1, own, heads + h, &keys, ahead);
                else if (n == 2) attend_group(2, own, heads + h, &keys, ahead);
                else if (n < GROUP) attend_group(3, own, heads + h, &keys, ahead);
                else attend_group(GROUP, own, heads + h, &keys, ahead);
            }
    }
}

#endif
