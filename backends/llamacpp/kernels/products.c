// Divides a product among the threads, with or without experts.
//
// The tokens are sorted by the matrix that they use, and cut into panels. A thread takes a panel and
// a run of strips, copies the panel to its own cache, and has the method multiply strip after strip.

#include <stdatomic.h>

#include "products.h"

// Packing weights for one product costs about as much as multiplying them by a few tokens.
enum { FEWEST_FOR_PLAIN = 16, TURNS = 4 };

typedef struct { int64_t input; float *output; } Slot;
typedef struct { int matrix, first, count; } Panel;

// The start of the scratch memory.
typedef struct { _Alignas(LINE) atomic_int taken; _Alignas(LINE) int panels, largest; } Queue;

// The rest is a thread's own from `tokens` on.
typedef struct {
    Queue *queue;
    Slot *slots;
    Panel *panels;
    int *ends;
    uint8_t *prepared, *tokens, *packed;
    float (*totals)[STRIP];
    uintptr_t end;
} Scratch;

INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t rows_of(const Tensor *tensor) { return tensor->ne[1] * tensor->ne[2] * tensor->ne[3]; }

// Only a row of floats can end in the middle of a part.
INLINE int64_t parts_of(const Tensor *node) { return divide_up(node->src[0]->ne[0], PART); }

INLINE char *row_of(const Tensor *tensor, int64_t at) {
    int64_t outer = at / tensor->ne[1];
    return (char *)tensor->data + at % tensor->ne[1] * tensor->nb[1] + outer % tensor->ne[2] * tensor->nb[2]
        + outer / tensor->ne[2] * tensor->nb[3];
}

// For experts, a mean over those that can be in use.
int64_t tokens_per_matrix(const Tensor *node) { return divide_up(rows_of(node), node->src[0]->ne[2]); }

bool is_product(const Tensor *node) {
    const Tensor *weights = node->src[0], *inputs = node->src[1];
    bool has_experts = node->op == GGML_OP_MUL_MAT_ID;
    if (inputs->type != GGML_TYPE_F32 || inputs->nb[0] != sizeof(float)
        || weights->ne[3] > 1 || (weights->ne[2] > 1 && !has_experts)) return false;
    // `extra` marks the weights that ggml has repacked in a way of its own.
    bool is_plain = weights->op == GGML_OP_NONE && !weights->extra;
    return is_packed(weights) || (is_plain && tokens_per_matrix(node) >= FEWEST_FOR_PLAIN);
}

INLINE void *take(uintptr_t *at, size_t bytes) {
    *at += GGML_PAD(bytes, LINE);
    return (void *)(*at - GGML_PAD(bytes, LINE));
}

static Scratch lay_out(const Method *method, const Tensor *node, void *start, int thread) {
    const Tensor *weights = node->src[0];
    int64_t slots = rows_of(node), parts = parts_of(node), room = GGML_PAD(least(slots, method->panel), 32);
    Scratch s = {.end = (uintptr_t)start};
    s.queue = take(&s.end, sizeof(Queue));
    s.slots = take(&s.end, slots * sizeof(Slot));
    s.panels = take(&s.end, (weights->ne[2] + slots / method->panel) * sizeof(Panel));
    s.ends = take(&s.end, weights->ne[2] * sizeof(int));
    s.prepared = take(&s.end, method->shares_preparing * rows_of(node->src[1]) * parts * method->part_bytes);
    for (int each = 0; each <= thread; each++) {
        s.tokens = take(&s.end, least(room * parts * method->part_bytes, method->panel_bytes) + 32 * method->part_bytes);
        s.packed = take(&s.end, packed_bytes(weights->type, parts) * !is_packed(weights));
        s.totals = take(&s.end, room * sizeof *s.totals);
    }
    return s;
}

size_t product_scratch(const Method *method, const Tensor *node, int threads) {
    return lay_out(method, node, NULL, threads - 1).end;
}

// Of a row of the output. ggml marks a place that no expert fills with -1.
INLINE int matrix_for(const Tensor *node, int64_t slot) {
    if (node->op == GGML_OP_MUL_MAT) return 0;
    const Tensor *ids = node->src[2];
    return *(int32_t *)((char *)ids->data + slot % ids->ne[0] * ids->nb[0] + slot / ids->ne[0] * ids->nb[1]);
}

// A token has one input for all its experts, or one for each.
INLINE int64_t input_for(const Tensor *node, int64_t slot) {
    int64_t inputs = node->src[1]->ne[1];
    return slot / node->ne[1] * inputs + slot % node->ne[1] % inputs;
}

static void sort_into_panels(const Method *method, const Tensor *node, const Scratch *s) {
    int matrices = node->src[0]->ne[2], panels = 0, largest = 0;
    memset(s->ends, 0, matrices * sizeof(int));
    for (int64_t slot = 0; slot < rows_of(node); slot++)
        if (matrix_for(node, slot) >= 0) s->ends[matrix_for(node, slot)]++;
    for (int matrix = 0, first = 0; matrix < matrices; matrix++) {
        int count = s->ends[matrix];
        int size = count ? GGML_PAD(divide_up(count, divide_up(count, method->panel)), 32) : 1;
        for (int at = 0; at < count; at += size) s->panels[panels++] = (Panel){matrix, first + at, least(size, count - at)};
        if (least(size, count) > largest) largest = least(size, count);
        s->ends[matrix] = first, first += count;
    }
    for (int64_t slot = 0; slot < rows_of(node); slot++) {
        int matrix = matrix_for(node, slot);
        if (matrix < 0) memset(row_of(node, slot), 0, node->ne[0] * sizeof(float));
        else s->slots[s->ends[matrix]++] = (Slot){input_for(node, slot), (float *)row_of(node, slot)};
    }
    s->queue->panels = panels, s->queue->largest = largest;
}

static void prepare_row(const Method *method, const Tensor *node, uint8_t *to, size_t step, int64_t input, int first, int parts) {
    const float *values = (float *)row_of(node->src[1], input) + first * PART;
    int count = least(parts * PART, node->src[1]->ne[0] - first * PART), whole = count / PART;
    method->prepare(to, step, values, whole, node->src[0]->type);
    if (whole == parts) return;
    float padded[PART] = {0};
    method->prepare(to + whole * step, step, memcpy(padded, values + whole * PART, count % PART * sizeof(float)), 1, node->src[0]->type);
}

static void prepare_share(const Method *method, const Thread *thread, const Tensor *node, const Scratch *s) {
    int64_t parts = parts_of(node), total = rows_of(node->src[1]) * parts;
    for (int64_t at = share(thread, total, 0), end = share(thread, total, 1), count; at < end; at += count) {
        count = least(end - at, parts - at % parts);
        prepare_row(method, node, s->prepared + at * method->part_bytes, method->part_bytes, at / parts, at % parts, count);
    }
}

static void gather(const Method *method, const Tensor *node, const Scratch *s, Panel panel, int first, int parts) {
    size_t size = method->part_bytes, step = panel.count * size;
    for (int t = 0; t < panel.count; t++) {
        int64_t input = s->slots[panel.first + t].input;
        uint8_t *to = s->tokens + t * size;
        if (!method->shares_preparing) {
            prepare_row(method, node, to, step, input, first, parts);
            continue;
        }
        const uint8_t *from = s->prepared + (input * parts_of(node) + first) * size;
        // A shared part is of 33 to 64 bytes.
        for (int p = 0; p < parts; p++, to += step, from += size)
            memcpy(to, from, 32), memcpy(to + size - 32, from + size - 32, 32);
    }
}

static void write_out(const Product *product, const Slot *slots, int64_t row, int rows, bool adds) {
    for (int t = 0; t < product->count; t++) {
        float *output = slots[t].output + row, *totals = product->totals[t];
        if (rows < STRIP) for (int r = 0; r < rows; r++) output[r] = totals[r] + (adds ? output[r] : 0);
        else EACH(v, 4) {
            __m256 sum = _mm256_load_ps(totals + 8 * v);
            if (adds) sum += _mm256_loadu_ps(output + 8 * v);
            _mm256_storeu_ps(output + 8 * v, sum);
        }
    }
}

// Some of the parts of every row. A turn is one of the `pieces` of a panel's strips.
typedef struct { int first, parts, pieces, turns; } Slice;
// A turn's strips, from the one that is next.
typedef struct { int panel, strip, end; } Turn;

static Turn turn_at(const Tensor *node, Slice slice, int number) {
    int strips = divide_up(node->ne[0], STRIP), piece = number % slice.pieces;
    if (number >= slice.turns) return (Turn){0};
    return (Turn){number / slice.pieces, strips * piece / slice.pieces, strips * (piece + 1) / slice.pieces};
}

static const uint8_t *strip_of(const Tensor *weights, int matrix, int strip) {
    size_t matrix_bytes = is_packed(weights) ? GGML_PAD(weights->ne[1], STRIP) * weights->nb[1] : weights->nb[2];
    return (uint8_t *)weights->data + matrix * matrix_bytes + strip * STRIP * weights->nb[1];
}

static void multiply_strip(const Method *method, const Tensor *node, const Scratch *s, Slice slice, Turn now, Turn next) {
    const Tensor *weights = node->src[0];
    Panel panel = s->panels[now.panel];
    Product product = {weights->type, slice.parts, panel.count, s->packed, NULL, packed_bytes(weights->type, slice.parts), s->tokens, s->totals};
    const uint8_t *strip = strip_of(weights, panel.matrix, now.strip);
    size_t skipped = packed_bytes(weights->type, slice.first);
    int rows = least(STRIP, node->ne[0] - now.strip * STRIP);
    if (is_packed(weights)) {
        product.weights = strip + skipped;
        if (next.end) product.next = strip_of(weights, s->panels[next.panel].matrix, next.strip) + skipped;
    } else {
        size_t bytes = least(product.bytes / STRIP, weights->nb[1] - skipped / STRIP);
        pack_strip(weights->type, s->packed, strip + skipped / STRIP, weights->nb[1], rows, bytes);
    }
    method->multiply(&product);
    write_out(&product, s->slots + panel.first, now.strip * STRIP, rows, slice.first > 0);
}

void compute_product(const Method *method, const Thread *thread, Tensor *node) {
    Scratch s = lay_out(method, node, thread->scratch, thread->number);
    if (!thread->number) sort_into_panels(method, node, &s), s.queue->taken = thread->count;
    if (method->shares_preparing) prepare_share(method, thread, node, &s);
    wait_for_all(thread);
    if (!s.queue->panels) return;
    // Each thread has several turns, so that a quick core can do some of a slow one's work.
    int pieces = least(divide_up(node->ne[0], STRIP), divide_up(TURNS * thread->count, s.queue->panels));
    int parts = parts_of(node), turns = s.queue->panels * pieces;
    // Rows that are too long for the cache are taken in slices, each of which adds to the output.
    int depth = method->panel_bytes / (s.queue->largest * method->part_bytes) / 8 * 8;
    for (int first = 0, earlier = 0; first < parts; first += depth, earlier += turns) {
        Slice slice = {first, least(depth, parts - first), pieces, turns};
        int gathered = -1;
        if (first) wait_for_all(thread);
        for (Turn now = turn_at(node, slice, thread->number), next; now.end; now = next) {
            next = now, next.strip++;
            if (next.strip == now.end) next = turn_at(node, slice, s.queue->taken++ - earlier);
            if (now.panel != gathered) gather(method, node, &s, s.panels[gathered = now.panel], first, slice.parts);
            multiply_strip(method, node, &s, slice, now, next);
        }
    }
}
