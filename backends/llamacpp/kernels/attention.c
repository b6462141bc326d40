// ggml's attention over a float16 or int8 cache: which way to attend, and what each thread takes.

#include "attention_few.h"
#include "attention_many.h"
#include "table.h"

// Packing a tile pays when this many rows see each of its keys.
enum { MANY = 12 };
// bfloat16 is coarser than the integers, and AMX gains little over fewer columns than this.
enum { DEEP = 1024 };

// The sources of a node.
enum { QUERIES, KEYS, VALUES, MASK, SINKS, PLACES };
enum { SCALE, SLOPES, CAP };

INLINE float parameter(const Tensor *node, int which) {
    float value;
    return memcpy(&value, node->op_params + which, sizeof value), value;
}

INLINE char *element(const Tensor *tensor, int64_t i1, int64_t i2, int64_t i3) {
    return (char *)tensor->data + i1 * tensor->nb[1] + i2 * tensor->nb[2] + i3 * tensor->nb[3];
}

// A slice is a run of tokens with one list of places in the cache. Heads are those of the keys.
INLINE int slices_of(const Tensor *node) { return node->src[QUERIES]->ne[3]; }
INLINE int heads_of(const Tensor *node) { return node->src[KEYS]->ne[2]; }
INLINE int tokens_of(const Tensor *node) { return node->src[QUERIES]->ne[1]; }
INLINE int sharing_of(const Tensor *node) { return node->src[QUERIES]->ne[2] / heads_of(node); }
INLINE int rows_of(const Tensor *node) { return tokens_of(node) * sharing_of(node); }
INLINE int columns_of(const Tensor *node) { return node->src[PLACES] ? node->src[PLACES]->ne[0] : node->src[KEYS]->ne[1]; }
INLINE int tiles_of(const Tensor *node) { return (columns_of(node) + TILE - 1) / TILE; }
INLINE bool has_whole_blocks(const Tensor *node) { return node->src[KEYS]->ne[0] % 32 == 0 && node->ne[0] % 32 == 0; }

static __attribute__((noinline)) Head head_at(const Tensor *node, int slice, int number) {
    Head head = {.columns = columns_of(node), .scale = parameter(node, SCALE), .cap = parameter(node, CAP)};
    EACH(i, 2) {
        const Tensor *cache = node->src[KEYS + i];
        int own = slice / (slices_of(node) / cache->ne[3]);
        *(i ? &head.values : &head.keys) = (Cache){element(cache, 0, number, own), cache->nb[1], cache->type, cache->ne[0]};
    }
    if (node->src[PLACES]) head.places = (const int32_t *)element(node->src[PLACES], slice, 0, 0);
    if (head.cap) head.scale /= head.cap;
    return head;
}

INLINE const uint16_t *mask_at(const Tensor *node, int slice, int token) {
    const Tensor *mask = node->src[MASK];
    return mask ? (const uint16_t *)element(mask, token, 0, slice % mask->ne[3]) : NULL;
}

static __attribute__((noinline)) Row row_at(const Tensor *node, int slice, int head, int number, const uint8_t *summary) {
    int sharing = sharing_of(node), token = number / sharing, own = head * sharing + number % sharing;
    const Tensor *sinks = node->src[SINKS];
    return (Row){
        .query = (const float *)element(node->src[QUERIES], token, own, slice),
        .mask = mask_at(node, slice, token),
        .seen = summary ? summary + (size_t)(slice * tokens_of(node) + token) * tiles_of(node) : NULL,
        .output = (float *)element(node, own, token, slice),
        // A sink is one more key, whose value is zero.
        .largest = sinks ? fmaxf(((const float *)sinks->data)[own] * (float)M_LOG2E, LOWEST_SCORE) : LOWEST_SCORE,
        .total = sinks != NULL,
    };
}

static void attend_by_few(const Tensor *node, const Head *head, Row *rows, int count) {
    for (int r = 0; r < count; r++) memset(rows[r].output, 0, node->nb[1]);
    attend_few(head, 1, rows, count, sharing_of(node), 0, 1);
}

// A weight of 0 does not hide an infinite value that only a neighbour can see, so such a row is done again alone.
static void finish(const Tensor *node, Workspace *workspace, int slice, int number, int row_number, const Row *row) {
    if (finish_row(row, node->ne[0]) || !row->mask) return;
    Head head = head_at(node, slice, number);
    Row alone = row_at(node, slice, number, row_number, NULL);
    alone.seen = row->seen;
    if (has_whole_blocks(node)) attend_by_few(node, &head, &alone, 1);
    else attend_many(workspace, &head, &alone, 1);
    finish_row(&alone, node->ne[0]);
}

// ---- Few rows

// Where heads are too few to share out, each thread takes some of the columns for all of them.
INLINE bool divides_columns(const Tensor *node, int threads) {
    return columns_of(node) > 2 * RUN * threads && (slices_of(node) == 1 || slices_of(node) * heads_of(node) < 4 * threads);
}

INLINE size_t part_bytes(const Tensor *node) {
    return GGML_PAD(slices_of(node) * heads_of(node) * rows_of(node) * (sizeof(Row) + node->nb[1]), 64);
}

// A thread's outputs are followed by its rows.
INLINE Row *rows_in_part(const Thread *thread, const Tensor *node, int number) {
    return (Row *)((char *)thread->scratch + number * part_bytes(node) + node->ne[3] * node->nb[3]);
}

static void join_parts(const Thread *thread, const Tensor *node, int at, Row *row) {
    for (int t = 0; t < thread->count; t++) row->largest = fmaxf(row->largest, rows_in_part(thread, node, t)[at].largest);
    row->total = 0;
    memset(row->output, 0, node->nb[1]);
    for (int t = 0; t < thread->count; t++) {
        const Row *part = rows_in_part(thread, node, t) + at;
        Floats weight = power_of_two(all(part->largest - row->largest));
        row->total += part->total * weight[0];
        for (int i = 0; i < node->ne[0]; i += LANES) FLOATS(row->output + i) += FLOATS(part->output + i) * weight;
    }
}

static void run_by_columns(const Thread *thread, const Tensor *node) {
    int heads = heads_of(node), count = rows_of(node), total = slices_of(node) * heads * count;
    Row *rows = rows_in_part(thread, node, thread->number);
    float *outputs = memset((char *)rows - total * node->nb[1], 0, total * node->nb[1]);
    for (int at = 0; at < total; at++) {
        rows[at] = row_at(node, at / count / heads, at / count % heads, at % count, NULL);
        rows[at].output = outputs + at * node->ne[0];
        // The sink counts once.
        if (thread->number) rows[at].total = 0;
    }
    for (int slice = 0; slice < slices_of(node); slice++) {
        Head all_heads[heads];
        for (int h = 0; h < heads; h++) all_heads[h] = head_at(node, slice, h);
        attend_few(all_heads, heads, rows + slice * heads * count, count, sharing_of(node), thread->number, thread->count);
    }
    wait_for_all(thread);
    for (int at = share(thread, total, 0); at < share(thread, total, 1); at++) {
        Row row = row_at(node, at / count / heads, at / count % heads, at % count, NULL);
        join_parts(thread, node, at, &row);
        finish(node, NULL, at / count / heads, at / count % heads, at % count, &row);
    }
}

static void run_by_heads(const Thread *thread, const Tensor *node) {
    int heads = heads_of(node), count = rows_of(node);
    Row rows[count];
    for (int at = thread->number; at < slices_of(node) * heads; at += thread->count) {
        Head head = head_at(node, at / heads, at % heads);
        for (int r = 0; r < count; r++) rows[r] = row_at(node, at / heads, at % heads, r, NULL);
        attend_by_few(node, &head, rows, count);
        for (int r = 0; r < count; r++) finish(node, NULL, at / heads, at % heads, r, rows + r);
    }
}

// ---- Many rows

static uint8_t summary_of(const uint16_t *mask, int width) {
    __m256i any = {0};
    int open = 0;
    for (int at = 0; width == TILE && at < TILE; at += 16) any |= _mm256_loadu_si256((const __m256i *)(mask + at));
    if (width == TILE && _mm256_testz_si256(any, any)) return PLAIN;
    for (int at = 0; at < width; at += 64) open += __builtin_popcountll(open_columns(mask + at, least(64, width - at)));
    return open;
}

// The mask can be larger than the cache, so it is read once and not for every head.
static void summarise(const Thread *thread, const Tensor *node, uint8_t *summary) {
    int tokens = tokens_of(node), total = slices_of(node) * tokens, tiles = tiles_of(node);
    for (int64_t at = share(thread, total, 0); at < share(thread, total, 1); at++)
        for (int tile = 0; tile < tiles; tile++)
            summary[at * tiles + tile] = summary_of(mask_at(node, at / tokens, at % tokens) + tile * TILE, least(TILE, columns_of(node) - tile * TILE));
    wait_for_all(thread);
}

// False where the rows of a strip are mostly of different sequences.
static bool is_dense(const Tensor *node, const Row *rows, int count) {
    if (!rows->seen || !has_whole_blocks(node)) return true;
    int64_t pairs = 0, columns = 0;
    for (int tile = 0; tile < tiles_of(node); tile++) {
        int seen = 0;
        for (int r = 0; r < count; r++) seen += least(TILE, rows[r].seen[tile]);
        pairs += seen, columns += seen ? TILE : 0;
    }
    // The end of a prompt has a short strip, which shares its tiles with the others.
    return pairs * SIDE >= columns * count * MANY / 2;
}

static void attend_block(const Tensor *node, Workspace *workspace, int slice, int number, int first, int count, const uint8_t *summary) {
    Head head = head_at(node, slice, number);
    Row rows[MOST_ROWS];
    for (int r = 0; r < count; r++) rows[r] = row_at(node, slice, number, first + r, summary);
    int dense_from = 0;
    for (int r = 0; r < count; r += SIDE) {
        int own = least(SIDE, count - r);
        if (is_dense(node, rows + r, own)) continue;
        if (dense_from < r) attend_many(workspace, &head, rows + dense_from, r - dense_from);
        attend_by_few(node, &head, rows + r, own);
        dense_from = r + own;
    }
    if (dense_from < count) attend_many(workspace, &head, rows + dense_from, count - dense_from);
    for (int r = 0; r < count; r++) finish(node, workspace, slice, number, first + r, rows + r);
}

static void run_by_strips(const Thread *thread, const Tensor *node) {
    Workspace *workspaces = thread->scratch;
    uint8_t *summary = node->src[MASK] ? (uint8_t *)(workspaces + thread->count) : NULL;
    if (summary) summarise(thread, node, summary);
    int heads = heads_of(node), strips = (rows_of(node) + SIDE - 1) / SIDE, total = slices_of(node) * heads * strips;
    begin_products();
    for (int at = share(thread, total, 0), end = share(thread, total, 1), count; at < end; at += count) {
        int first = at % strips * SIDE, left = least(end - at, strips - at % strips);
        // Blocks of like sizes.
        count = left / ((left + STRIPS - 1) / STRIPS);
        int rows = least(count * SIDE, rows_of(node) - first);
        attend_block(node, workspaces + thread->number, at / strips / heads, at / strips % heads, first, rows, summary);
    }
    end_products();
}

// ---- The choice

// A single strip for each head would leave most of many threads idle.
INLINE bool has_many_rows(const Tensor *node, int threads) {
    int count = rows_of(node);
    return !has_whole_blocks(node) || count > SIDE || (count >= MANY && 2 * slices_of(node) * heads_of(node) > threads);
}

// Not: ALiBi, a mask for each head, or a few rows whose heads have an unusual size.
static bool covers(const Tensor *node) {
    const Tensor *k = node->src[KEYS], *v = node->src[VALUES], *mask = node->src[MASK];
    return node->src[QUERIES]->type == GGML_TYPE_F32 && (v->type == GGML_TYPE_F16 || v->type == GGML_TYPE_Q8_0)
        && (!mask || (mask->type == GGML_TYPE_F16 && mask->ne[2] == 1)) && k->ne[2] == v->ne[2]
        && parameter(node, SCALE) > 0 && !parameter(node, SLOPES) && parameter(node, CAP) >= 0
        && k->ne[0] % 8 == 0 && v->ne[0] % 8 == 0 && k->ne[0] <= LARGEST_HEAD && v->ne[0] <= LARGEST_HEAD
        && (has_whole_blocks(node) || rows_of(node) >= MANY)
        && (INSTRUCTIONS != AMX || (columns_of(node) >= DEEP && rows_of(node) >= MANY));
}

static size_t scratch(const Tensor *node, int threads) {
    size_t summary = (size_t)slices_of(node) * tokens_of(node) * tiles_of(node), bytes = 0;
    // ggml plans for the threads that it asks for, and may get fewer.
    if (has_many_rows(node, 1)) bytes = threads * sizeof(Workspace) + summary;
    if (rows_of(node) <= SIDE && (slices_of(node) == 1 || slices_of(node) * heads_of(node) < 4 * threads))
        bytes += threads * part_bytes(node);
    return bytes;
}

static void run(const Thread *thread, Tensor *node) {
    if (has_many_rows(node, thread->count)) run_by_strips(thread, node);
    else if (divides_columns(node, thread->count)) run_by_columns(thread, node);
    else run_by_heads(thread, node);
}

KERNEL(attention, GGML_OP_FLASH_ATTN_EXT, .typed = KEYS, .types = TYPE(F16) | TYPE(Q8_0), .covers = covers, .scratch = scratch, .run = run);
