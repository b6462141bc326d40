// The blocks of Q8_0 weights and activations, and a product of them.

#pragma once
#include "shared.h"

enum { BLOCK = 32, ROWS = 4 };
// A panel of activations, in tokens and blocks, stays in the second-level cache.
enum { PANEL = 64, DEPTH = 64 };

typedef struct { uint16_t scale; int8_t values[BLOCK]; } Block;

typedef struct {
    const Block *weights, *tokens;
    float *output;
    int64_t weight_step, token_step, output_step;
} Product;
