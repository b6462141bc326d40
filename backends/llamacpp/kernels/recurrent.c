// Gated DeltaNet. ggml goes over a head's state four times for each token, and this does once.
//
// For each token: state *= decay; change = (value - state . key) * rate; state += change x key;
// output = state . query. Each number of the value has its own row of the state.

#include "table.h"
#include "vectors.h"

// A task is BAND rows of one head's state, which stay in the first-level cache.
enum { VECTORS = 4, BAND = VECTORS * LANES, LARGEST_STATE = 256 };
// From this many tokens it pays to transpose the band, so that nothing is summed across lanes.
enum { MANY = 4 };
enum { QUERIES, KEYS, VALUES, DECAYS, RATES, STATE };

typedef struct { const Tensor *node; int sequence, head, first, size; } Band;
typedef struct { const float *query, *key, *value; float decay, rate, *output; } Token;

// Queries and keys may have fewer heads and sequences than the values.
INLINE const float *source_at(const Band *band, int source, int token) {
    const Tensor *own = band->node->src[source];
    int sequence = band->sequence / (int)(band->node->src[VALUES]->ne[3] / own->ne[3]);
    return (const float *)((char *)own->data + band->head % (int)own->ne[1] * own->nb[1] + token * own->nb[2] + sequence * own->nb[3]);
}

static Token token_at(const Band *band, int at) {
    const Tensor *values = band->node->src[VALUES];
    int64_t row = (band->sequence * values->ne[2] + at) * values->ne[1] + band->head;
    return (Token){
        source_at(band, QUERIES, at), source_at(band, KEYS, at), source_at(band, VALUES, at) + band->first,
        expf(*source_at(band, DECAYS, at)), *source_at(band, RATES, at), (float *)band->node->data + row * band->size + band->first,
    };
}

// The outputs are followed by the states after the last token, the one before it, and so on.
INLINE float *state_after(const Band *band, int tokens_back) {
    const int64_t *shape = band->node->src[VALUES]->ne, size = band->size;
    int64_t head = (tokens_back * shape[3] + band->sequence) * shape[1] + band->head;
    return (float *)band->node->data + size * shape[1] * shape[2] * shape[3] + (head * size + band->first) * size;
}

static void step_once(const Band *band, Token token, const float *before, float *after) {
    int size = band->size;
    for (int row = 0; row < BAND; row += 4, before += 4 * size, after += 4 * size) {
        Floats recalled[4] = {0}, outputs[4] = {0};
        for (int at = 0; at < size; at += LANES) EACH(r, 4) recalled[r] += FLOATS(before + r * size + at) * FLOATS(token.key + at);
        __m128 change = (_mm_loadu_ps(token.value + row) - four_totals(recalled) * token.decay) * token.rate;
        for (int at = 0; at < size; at += LANES) EACH(r, 4) {
            Floats state = FLOATS(before + r * size + at) * token.decay + FLOATS(token.key + at) * change[r];
            FLOATS(after + r * size + at) = state;
            outputs[r] += state * FLOATS(token.query + at);
        }
        _mm_storeu_ps(token.output + row, four_totals(outputs) / sqrtf(size));
    }
}

// The pass for one token also finds what the next one's key recalls.
static void step_many(const Band *band, int count, const float *before, float *after) {
    int size = band->size;
    float states[LARGEST_STATE][BAND] __attribute__((aligned(64)));
    transpose_cells(before, size, states, BAND, BAND, size);
    Token token = token_at(band, 0);
    Floats recalled[VECTORS] = {0};
    for (int at = 0; at < size; at++) EACH(i, VECTORS) recalled[i] += FLOATS(states[at] + LANES * i) * token.key[at];
    for (int t = 0; t < count; t++) {
        Token next = token_at(band, least(t + 1, count - 1));
        Floats change[VECTORS], outputs[VECTORS];
        EACH(i, VECTORS) {
            change[i] = (FLOATS(token.value + LANES * i) - recalled[i] * token.decay) * token.rate;
            recalled[i] = outputs[i] = all(0);
            __builtin_prefetch(next.value + LANES * i), __builtin_prefetch(next.output + LANES * i);
        }
        // Tokens lie too far apart for the processor to fetch them by itself.
        for (int at = 0; at < size; at += 16)
            __builtin_prefetch(next.query + at), __builtin_prefetch(next.key + (next.key - token.key) + at);
        for (int at = 0; at < size; at++) {
            float key = token.key[at], query = token.query[at], next_key = next.key[at];
            EACH(i, VECTORS) {
                Floats state = FLOATS(states[at] + LANES * i) * token.decay + change[i] * key;
                FLOATS(states[at] + LANES * i) = state;
                outputs[i] += state * query;
                recalled[i] += state * next_key;
            }
        }
        EACH(i, VECTORS) FLOATS(token.output + LANES * i) = outputs[i] * (1 / sqrtf(size));
        token = next;
    }
    transpose_cells(states, BAND, after, size, size, BAND);
}

static void run(const Thread *thread, Tensor *node) {
    const Tensor *values = node->src[VALUES], *states = node->src[STATE];
    int size = values->ne[0], heads = values->ne[1], tokens = values->ne[2], kept = node->op_params[0];
    int bands = size / BAND, total = values->ne[3] * heads * bands, together = tokens - kept + 1;
    for (int at = share(thread, total, 0); at < share(thread, total, 1); at++) {
        Band band = {node, at / bands / heads, at / bands % heads, at % bands * BAND, size};
        const float *state = (float *)((char *)states->data + band.sequence * states->nb[3]) + (band.head * size + band.first) * size;
        if (together >= MANY) {
            step_many(&band, together, state, state_after(&band, kept - 1));
            state = state_after(&band, kept - 1);
        }
        for (int t = together >= MANY ? together : 0; t < tokens; t++) {
            float *after = state_after(&band, least(tokens - 1 - t, kept - 1));
            step_once(&band, token_at(&band, t), state, after);
            state = after;
        }
    }
}

// Not a decay for each number of the key, as Kimi's has.
static bool covers(const Tensor *node) {
    int64_t size = node->src[VALUES]->ne[0];
    return size % BAND == 0 && size <= LARGEST_STATE && node->src[KEYS]->ne[0] == size && node->src[DECAYS]->ne[0] == 1;
}

KERNEL(delta_net, GGML_OP_GATED_DELTA_NET, .types = TYPE(F32), .covers = covers, .run = run);
