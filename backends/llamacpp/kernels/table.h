// The table of kernels. A file adds a row with KERNEL, and the linker gathers the rows.

#pragma once
#include "shared.h"

// Each includes those before it. A file's name says which one it is compiled for.
typedef enum { AVX2 = 1, AVX512, AMX } Instructions;
#if defined __AMX_TILE__
#define INSTRUCTIONS AMX
#elif defined __AVX512F__
#define INSTRUCTIONS AVX512
#else
#define INSTRUCTIONS AVX2
#endif

typedef struct {
    const char *name;
    enum ggml_op op;
    // The source `typed` must have one of `types`, which is a union of TYPE(...).
    int typed;
    uint64_t types;
    // Every thread asks, and so does the planner, before the tensors have their values.
    bool (*covers)(const Tensor *node);
    // Bytes of `thread->scratch`, which all threads share and which is aligned to 64. May be null.
    size_t (*scratch)(const Tensor *node, int threads);
    // Every thread calls it, and takes its share.
    void (*run)(const Thread *thread, Tensor *node);
    Instructions instructions;
    uint64_t calls;
} Kernel;

#define TYPE(name) (1ull << GGML_TYPE_##name)
#define KERNEL(id, ...) \
    static Kernel id##_row __attribute__((used, section("kernels"), aligned(8))) = \
        {.name = #id, .instructions = INSTRUCTIONS, .op = __VA_ARGS__}

// The best instructions that kernels may use. While it is 0, ggml's kernels do everything.
extern int hearthgate_instructions;

// Any of ggml's functions can be declared like this. The loader fills in its address.
extern void (*stock_ggml_barrier)(void *pool);

INLINE void wait_for_all(const Thread *thread) { stock_ggml_barrier(thread->pool); }
