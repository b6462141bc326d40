// Attention over a 16-bit cache.
//
// Below 64 query rows ggml takes one key and one head at a time, with a call to expf for each,
// and above that it computes the masked pairs too. This takes up to three rows at once, which
// share the loading of each key, and only the keys that one of them can see.

#include "shared.h"

enum { TILE = 64, GROUP = 3, BLOCK = 48, HALF_MINUS_INFINITY = 0xFC00 };

void (*stock_ggml_compute_forward_flash_attn_ext)(const Thread *, Tensor *);

// One head of one token, with its softmax so far.
typedef struct {
    const float *query;
    const uint16_t *mask;
    float *output;
    float largest, total;
} Row;

// The visible keys among TILE columns of the mask.
typedef struct {
    int count;
    int columns[TILE + 8];
    const uint16_t *keys[TILE + 8], *values[TILE + 8];
} Keys;

// A bit for each column that the mask leaves open.
INLINE uint64_t open_columns(const uint16_t *mask, int width) {
    uint64_t hidden = width < TILE ? ~0ull << width : 0;
    int at = 0;
    for (; at + 16 <= width; at += 16) {
        __m256i entries = _mm256_loadu_si256((const __m256i *)(mask + at));
        __m256i same = _mm256_cmpeq_epi16(entries, _mm256_set1_epi16((short)HALF_MINUS_INFINITY));
        __m128i low = _mm256_castsi256_si128(same), high = _mm256_extracti128_si256(same, 1);
        hidden |= (uint64_t)_mm_movemask_epi8(_mm_packs_epi16(low, high)) << at;
    }
    for (; at < width; at++) hidden |= (uint64_t)(mask[at] == HALF_MINUS_INFINITY) << at;
    return ~hidden;
}

INLINE void score(int n, const Row *rows, const Keys *keys, int size, float scores[][TILE]) {
    for (int first = 0; first < keys->count; first += 4) {
        __m256 sums[GROUP][4] = {0};
        for (int at = 0; at < size; at += 8) {
            EACH(k, 4) {
                __m256 key = widen(keys->keys[first + k] + at);
                EACH(r, n) sums[r][k] += key * _mm256_loadu_ps(rows[r].query + at);
            }
        }
        EACH(r, n) _mm_storeu_ps(scores[r] + first, four_sums(sums[r]));
    }
}

// Turns scores into weights, and returns the factor by which the row's earlier weights shrink.
INLINE float weigh(Row *row, const Keys *keys, float scale, float *scores) {
    uint16_t gathered[TILE];
    const uint16_t *mask = row->mask + keys->columns[0];
    if (keys->count < TILE) {
        for (int k = 0; k < keys->count; k++) gathered[k] = row->mask[keys->columns[k]];
        for (int k = keys->count; k % 8; k++) gathered[k] = HALF_MINUS_INFINITY;
        mask = gathered;
    }
    __m256 hidden = _mm256_set1_ps(-INFINITY), most = _mm256_set1_ps(row->largest);
    for (int k = 0; k < keys->count; k += 8) {
        __m256 bias = widen(mask + k), biased = _mm256_loadu_ps(scores + k) * scale + bias;
        biased = _mm256_blendv_ps(biased, hidden, _mm256_cmp_ps(bias, hidden, _CMP_EQ_OQ));
        _mm256_storeu_ps(scores + k, biased);
        most = _mm256_max_ps(biased, most);
    }
    float largest = largest_of(most);
    float shrink = exponential(_mm256_set1_ps(row->largest - largest))[0];
    __m256 sum = {0};
    for (int k = 0; k < keys->count; k += 8) {
        __m256 weights = exponential(_mm256_loadu_ps(scores + k) - largest);
        _mm256_storeu_ps(scores + k, weights);
        sum += weights;
    }
    row->largest = largest;
    row->total = row->total * shrink + sum_of(sum);
    return shrink;
}

INLINE void attend(int n, Row *rows, const Keys *keys, const Tensor *node) {
    float scale, weights[GROUP][TILE], shrink[GROUP];
    memcpy(&scale, node->op_params, sizeof scale);
    score(n, rows, keys, node->src[1]->ne[0], weights);
    EACH(r, n) shrink[r] = weigh(rows + r, keys, scale, weights[r]);
    for (int at = 0; at < node->ne[0]; at += 32) {
        __m256 sums[GROUP][4];
        EACH(r, n) EACH(i, 4) sums[r][i] = _mm256_loadu_ps(rows[r].output + at + 8 * i) * shrink[r];
        for (int k = 0; k < keys->count; k++) {
            EACH(i, 4) {
                __m256 value = widen(keys->values[k] + at + 8 * i);
                EACH(r, n) sums[r][i] += value * weights[r][k];
            }
        }
        EACH(r, n) EACH(i, 4) _mm256_storeu_ps(rows[r].output + at + 8 * i, sums[r][i]);
    }
}

// `head` counts the heads of the keys, and `slice` a run of tokens with one list of cache cells.
static void find_keys(Keys *keys, const Tensor *node, int head, int slice, int start, uint64_t open) {
    const Tensor *k = node->src[1], *v = node->src[2], *lists = node->src[5];
    const int32_t *cells = lists ? (int32_t *)((char *)lists->data + slice * lists->nb[1]) : NULL;
    const char *key = (char *)k->data + head * k->nb[2], *value = (char *)v->data + head * v->nb[2];
    size_t key_step = k->nb[1], value_step = v->nb[1];
    int count = 0;
    for (; open; open &= open - 1) {
        int column = start + __builtin_ctzll(open), cell = cells ? cells[column] : column;
        keys->columns[count] = column;
        keys->keys[count] = (const uint16_t *)(key + cell * key_step);
        keys->values[count] = (const uint16_t *)(value + cell * value_step);
        count += cell >= 0;
    }
    // Keys are scored four at a time.
    for (int extra = count; extra % 4; extra++) keys->keys[extra] = keys->keys[0];
    keys->count = count;
}

static Row new_row(const Tensor *node, int slice, int token, int head) {
    const Tensor *q = node->src[0], *mask = node->src[3];
    Row row = {
        (float *)((char *)q->data + token * q->nb[1] + head * q->nb[2] + slice * q->nb[3]),
        (uint16_t *)((char *)mask->data + token * mask->nb[1] + slice % mask->ne[3] * mask->nb[3]),
        (float *)((char *)node->data + head * node->nb[1] + token * node->nb[2] + slice * node->nb[3]),
        // Finite, so that subtracting it from a hidden score gives no NaN.
        .largest = -1e30f,
    };
    memset(row.output, 0, node->nb[1]);
    return row;
}

// A block of rows goes through the keys together, so that each tile is fetched from memory once.
static void attend_block(const Tensor *node, int slice, int head, int first, int count) {
    int sharing = node->src[0]->ne[2] / node->src[1]->ne[2];
    int columns = node->src[5] ? node->src[5]->ne[0] : node->src[1]->ne[1];
    // Where it can, a group stays within one token, whose heads see the same keys.
    int group = sharing % 3 && sharing % 2 == 0 ? 2 : GROUP;
    Row rows[BLOCK];
    Keys keys;
    for (int r = 0; r < count; r++)
        rows[r] = new_row(node, slice, (first + r) / sharing, head * sharing + (first + r) % sharing);
    for (int start = 0; start < columns; start += TILE) {
        uint64_t found = 0;
        for (int r = 0; r < count; r += group) {
            int n = least(group, count - r), width = least(TILE, columns - start);
            uint64_t open = open_columns(rows[r].mask + start, width);
            for (int i = r + 1; i < r + n; i++)
                if (rows[i].mask != rows[i - 1].mask) open |= open_columns(rows[i].mask + start, width);
            if (!open) continue;
            if (open != found) find_keys(&keys, node, head, slice, start, found = open);
            if (n == 3) attend(3, rows + r, &keys, node);
            else if (n == 2) attend(2, rows + r, &keys, node);
            else attend(1, rows + r, &keys, node);
        }
    }
    for (int r = 0; r < count; r++) {
        float share = rows[r].total == 0 ? 0 : 1 / rows[r].total;
        __m256 sum = {0};
        for (float *at = rows[r].output; at < rows[r].output + node->ne[0]; at += 8) {
            _mm256_storeu_ps(at, _mm256_loadu_ps(at) * share);
            sum += _mm256_loadu_ps(at);
        }
        // A weight of 0 does not hide an infinite value that only a neighbour can see.
        if (count > 1 && !isfinite(sum_of(sum))) attend_block(node, slice, head, first + r, 1);
    }
}

// Not: a quantised cache, attention sinks, ALiBi, a cap on scores, or heads of an odd size.
static int is_covered(const Tensor *node) {
    const Tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *mask = node->src[3];
    return q->type == GGML_TYPE_F32 && k->type == GGML_TYPE_F16 && v->type == GGML_TYPE_F16
        && mask && mask->type == GGML_TYPE_F16 && mask->ne[2] == 1 && !node->src[4]
        && !node->op_params[1] && !node->op_params[2] && k->ne[0] % 8 == 0 && v->ne[0] % 32 == 0
        && k->ne[2] == v->ne[2] && k->ne[3] == 1 && v->ne[3] == 1;
}

void ggml_compute_forward_flash_attn_ext(const Thread *thread, Tensor *node) {
    if (!hearthgate_switch || !is_covered(node)) {
        stock_ggml_compute_forward_flash_attn_ext(thread, node);
        return;
    }
    const Tensor *q = node->src[0];
    int heads = node->src[1]->ne[2], rows = q->ne[1] * q->ne[2] / heads, turn = 0;
    for (int slice = 0; slice < q->ne[3]; slice++)
        for (int head = 0; head < heads; head++)
            for (int first = 0; first < rows; first += BLOCK)
                if (turn++ % thread->count == thread->number)
                    attend_block(node, slice, head, first, least(BLOCK, rows - first));
}
