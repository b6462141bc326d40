// ggml offers every node to these two functions first, and they look it up in the table.

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "products.h"

enum { ALIGNMENT = 64, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };

extern Kernel __start_kernels[], __stop_kernels[];
int hearthgate_instructions;
void (*stock_ggml_barrier)(void *);
bool (*stock_ggml_cpu_extra_compute_forward)(const Thread *, Tensor *);
bool (*stock_ggml_cpu_extra_work_size)(int, const Tensor *, size_t *);

// Of the rows that fit, the one with the best instructions.
static Kernel *kernel_for(const Tensor *node) {
    Kernel *best = NULL;
    // ggml cannot read packed weights, so ours multiply them even while they are off.
    int allowed = hearthgate_instructions ? hearthgate_instructions : node->src[0] && is_packed(node->src[0]);
    for (Kernel *row = __start_kernels; row < __stop_kernels; row++)
        if (row->op == node->op && (int)row->instructions <= allowed
            && (!best || row->instructions > best->instructions)
            && row->types >> node->src[row->typed]->type & 1 && row->covers(node))
            best = row;
    return best;
}

bool ggml_cpu_extra_work_size(int threads, const Tensor *node, size_t *size) {
    const Kernel *kernel = kernel_for(node);
    if (!kernel) return stock_ggml_cpu_extra_work_size(threads, node, size);
    *size = kernel->scratch ? kernel->scratch(node, threads) + ALIGNMENT : 0;
    return true;
}

bool ggml_cpu_extra_compute_forward(const Thread *thread, Tensor *node) {
    Kernel *kernel = kernel_for(node);
    if (!kernel) return stock_ggml_cpu_extra_compute_forward(thread, node);
    Thread aligned = *thread;
    aligned.scratch = (void *)GGML_PAD((uintptr_t)thread->scratch, ALIGNMENT);
    if (!thread->number) kernel->calls++;
    kernel->run(&aligned, node);
    return true;
}

const Kernel *hearthgate_kernel(int at) { return at < __stop_kernels - __start_kernels ? __start_kernels + at : NULL; }

// The best instructions that the processor has and that Linux lets this process use.
int hearthgate_usable_instructions(void) {
    unsigned a, b, c, d, tiles = 1 << 22 | 1 << 24 | 1 << 25;
    if (!(__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw")
          && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq"))) return AVX2;
    __cpuid_count(7, 1, a, b, c, d);
    bool has_bfloat16 = a >> 5 & 1;
    __cpuid_count(7, 0, a, b, c, d);
    return has_bfloat16 && (d & tiles) == tiles && !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) ? AMX : AVX512;
}
