// The short convolution before a recurrent layer, and the copies that bring it its inputs and state.
//
// The convolution wants each channel's tokens together, and the layers around it each token's
// channels. ggml changes between the two a number at a time, and this does 64 at a time.

#include "table.h"
#include "vectors.h"

// A line of the cache has two vectors of channels.
enum { CHANNELS = 16, LONG_ROW = 4096 };

INLINE float *row_of(const Tensor *tensor, int64_t row, int64_t sequence) {
    return (float *)((char *)tensor->data + row * tensor->nb[1] + sequence * tensor->nb[2]);
}

// ---- Each channel's last inputs, followed by its new ones

static bool covers_joining(const Tensor *node) {
    const Tensor *old = node->src[0], *new = node->src[1];
    return node->op_params[0] == 0 && old->nb[0] == sizeof(float) && new->nb[1] == sizeof(float)
        && node->nb[0] == sizeof(float) && node->ne[1] % CHANNELS == 0 && node->ne[3] == 1;
}

static void join(const Thread *thread, Tensor *node) {
    const Tensor *old = node->src[0], *new = node->src[1];
    int64_t first = share(thread, node->ne[1] / CHANNELS, 0) * CHANNELS, end = share(thread, node->ne[1] / CHANNELS, 1) * CHANNELS;
    int64_t kept = old->ne[0], tokens = new->ne[0], whole = tokens / 8 * 8;
    int64_t old_step = old->nb[1] / sizeof(float), new_step = new->nb[0] / sizeof(float), step = node->nb[1] / sizeof(float);
    for (int sequence = 0; sequence < node->ne[2]; sequence++)
        for (int64_t channel = first; channel < end; channel += CHANNELS) {
            const float *before = row_of(old, channel, sequence), *from = row_of(new, channel, sequence);
            float *to = row_of(node, channel, sequence);
            for (int t = 0; t < kept; t++) UNROLLED(c, CHANNELS) to[c * step + t] = before[c * old_step + t];
            if (whole) transpose_cells(from, new_step, to + kept, step, whole, CHANNELS);
            for (int t = whole; t < tokens; t++) UNROLLED(c, CHANNELS) to[c * step + kept + t] = from[t * new_step + c];
        }
}

KERNEL(convolution_inputs, GGML_OP_CONCAT, .types = TYPE(F32), .covers = covers_joining, .run = join);

// ---- Keeping each channel's last three inputs. ggml calls memcpy for every channel.

static bool covers_keeping(const Tensor *node) {
    const Tensor *last = node->src[0];
    return last->ne[0] == 3 && last->nb[0] == sizeof(float) && last->ne[3] == 1 && node->type == GGML_TYPE_F32
        && node->nb[0] == sizeof(float) && node->ne[0] == 3 * last->ne[1] && node->ne[1] == last->ne[2];
}

static void keep(const Thread *thread, Tensor *node) {
    const Tensor *last = node->src[0];
    int64_t first = share(thread, last->ne[1], 0), end = share(thread, last->ne[1], 1), step = last->nb[1] / sizeof(float);
    for (int sequence = 0; sequence < last->ne[2]; sequence++) {
        const float *from = row_of(last, 0, sequence);
        float *to = row_of(node, sequence, 0);
        for (int64_t channel = first; channel < end; channel++) memcpy(to + 3 * channel, from + channel * step, 3 * sizeof(float));
    }
}

KERNEL(convolution_state, GGML_OP_CPY, .types = TYPE(F32), .covers = covers_keeping, .run = keep);

// ---- The convolution, four tokens wide

static bool covers_convolution(const Tensor *node) { return node->src[1]->ne[0] == 4 && node->ne[0] % CHANNELS == 0; }

// Both take eight channels.
INLINE void convolve_eight(const float *inputs, int64_t step, const float *weights, float *output, int64_t output_step) {
    __m256i sums[8], tokens[8];
    UNROLLED(c, 8) {
        Floats sum = {0};
        EACH(i, 4) sum += FLOATS(inputs + c * step + i) * weights[4 * c + i];
        sums[c] = (__m256i)sum;
    }
    transpose(sums, tokens);
    UNROLLED(t, 8) FLOATS(output + t * output_step) = (Floats)tokens[t];
}

INLINE void convolve_one(const float *inputs, int64_t step, const float *weights, float *output) {
    __m256 products[4];
    EACH(c, 4) products[c] = _mm256_loadu2_m128(inputs + (c + 4) * step, inputs + c * step) * _mm256_loadu2_m128(weights + 4 * c + 16, weights + 4 * c);
    FLOATS(output) = _mm256_hadd_ps(_mm256_hadd_ps(products[0], products[1]), _mm256_hadd_ps(products[2], products[3]));
}

static void convolve(const Thread *thread, Tensor *node) {
    int64_t first = share(thread, node->ne[0] / CHANNELS, 0) * CHANNELS, end = share(thread, node->ne[0] / CHANNELS, 1) * CHANNELS;
    int64_t tokens = node->ne[1], step = node->src[0]->nb[1] / sizeof(float);
    for (int sequence = 0; sequence < node->ne[2]; sequence++)
        for (int64_t channel = first; channel < end; channel += CHANNELS)
            for (int t = 0; t < tokens; t += t + 8 <= tokens ? 8 : 1)
                for (int64_t c = channel; c < channel + CHANNELS; c += 8) {
                    const float *inputs = row_of(node->src[0], c, sequence) + t, *weights = row_of(node->src[1], c, 0);
                    float *output = row_of(node, t, sequence) + c;
                    if (t + 8 <= tokens) convolve_eight(inputs, step, weights, output, node->nb[1] / sizeof(float));
                    else convolve_one(inputs, step, weights, output);
                }
}

KERNEL(convolution, GGML_OP_SSM_CONV, .types = TYPE(F32), .covers = covers_convolution, .run = convolve);

// ---- Fetching states. ggml gives each to one thread, and one sequence has only one.

static bool covers_states(const Tensor *node) {
    const Tensor *states = node->src[0];
    return node->ne[0] >= LONG_ROW && node->ne[2] * node->ne[3] == 1 && states->nb[0] == sizeof(float) && node->type == GGML_TYPE_F32;
}

static void fetch_states(const Thread *thread, Tensor *node) {
    const Tensor *states = node->src[0], *numbers = node->src[1];
    int64_t size = node->ne[0], end = share(thread, size * node->ne[1], 1);
    for (int64_t at = share(thread, size * node->ne[1], 0), count; at < end; at += count) {
        int32_t number = *(int32_t *)((char *)numbers->data + at / size * numbers->nb[0]);
        count = least(end - at, size - at % size);
        memcpy(row_of(node, at / size, 0) + at % size, row_of(states, number, 0) + at % size, count * sizeof(float));
    }
}

KERNEL(states, GGML_OP_GET_ROWS, .types = TYPE(F32), .covers = covers_states, .run = fetch_states);
