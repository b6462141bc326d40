// RMS norms. ggml adds up the squares one at a time, in doubles.

#include "table.h"
#include "vectors.h"

void (*stock_ggml_compute_forward_rms_norm_mul_fused)(const Thread *, Tensor *, Tensor *);

INLINE float *row_of(const Tensor *tensor, int i1, int i2, int i3) {
    return (float *)((char *)tensor->data + i1 * tensor->nb[1] + i2 * tensor->nb[2] + i3 * tensor->nb[3]);
}

static bool covers(const Tensor *node) { return node->ne[0] % (4 * LANES) == 0 && node->src[0]->nb[0] == sizeof(float); }

INLINE void normalise(const Thread *thread, const Tensor *norm, const float *weights, Tensor *result) {
    int size = norm->ne[0], inner = norm->ne[1], middle = norm->ne[2], rows = inner * middle * norm->ne[3];
    float epsilon;
    memcpy(&epsilon, norm->op_params, sizeof epsilon);
    for (int row = share(thread, rows, 0), end = share(thread, rows, 1); row < end; row++) {
        const float *input = row_of(norm->src[0], row % inner, row / inner % middle, row / inner / middle);
        float *output = row_of(result, row % inner, row / inner % middle, row / inner / middle);
        Floats squares[4] = {0};
        for (int at = 0; at < size; at += 4 * LANES) EACH(i, 4) squares[i] += FLOATS(input + at + LANES * i) * FLOATS(input + at + LANES * i);
        float factor = 1 / sqrtf(total_of(squares[0] + squares[1] + squares[2] + squares[3]) / size + epsilon);
        for (int at = 0; at < size; at += LANES) FLOATS(output + at) = FLOATS(input + at) * factor * (weights ? FLOATS(weights + at) : all(1));
    }
}

static void run(const Thread *thread, Tensor *node) { normalise(thread, node, NULL, node); }

KERNEL(rms_norm, GGML_OP_RMS_NORM, .types = TYPE(F32), .covers = covers, .run = run);

// ggml joins a norm and the product with its weights before it asks the table, and calls this.
void ggml_compute_forward_rms_norm_mul_fused(const Thread *thread, Tensor *norm, Tensor *product) {
    const Tensor *weights = product->src[product->src[0] == norm];
    if (!hearthgate_instructions || !covers(norm) || weights->ne[1] * weights->ne[2] * weights->ne[3] != 1) {
        stock_ggml_compute_forward_rms_norm_mul_fused(thread, norm, product);
        return;
    }
    if (!thread->number) rms_norm_row.calls++;
    normalise(thread, norm, weights->data, product);
}
