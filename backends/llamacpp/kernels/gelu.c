// GELU, of which vision towers have much. ggml looks each value up in a table of halves.

#include "table.h"
#include "vectors.h"

static int64_t vectors_in(const Tensor *node) { return node->ne[0] * node->ne[1] * node->ne[2] * node->ne[3] / LANES; }

static bool is_dense(const Tensor *tensor) {
    size_t stride = sizeof(float);
    for (int i = 0; i < GGML_MAX_DIMS; stride *= tensor->ne[i++])
        if (tensor->nb[i] != stride) return false;
    return true;
}

static bool covers(const Tensor *node) {
    return node->op_params[0] == GGML_UNARY_OP_GELU && node->ne[0] % LANES == 0 && is_dense(node) && is_dense(node->src[0]);
}

// The usual approximation by tanh, written as a logistic function.
static void run(const Thread *thread, Tensor *node) {
    const float scale = -2 * M_LOG2E * sqrt(M_2_PI);
    const Floats *input = node->src[0]->data;
    Floats *output = node->data;
    for (int64_t at = share(thread, vectors_in(node), 0), end = share(thread, vectors_in(node), 1); at < end; at++) {
        Floats x = input[at], power = x * (x * x * (0.044715f * scale) + scale);
        output[at] = x / (1 + power_of_two(smaller(all(126), power)));
    }
}

KERNEL(gelu, GGML_OP_UNARY, .types = TYPE(F32), .covers = covers, .run = run);
