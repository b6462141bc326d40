// A kind of ggml buffer, which packs the weights that libllama loads into it.
//
// The structures here are from ggml's private headers, and so for the checked releases only.

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "products.h"

typedef struct Buffer Buffer;
typedef struct Kind Kind;

// The virtual functions of ggml::cpu::extra_buffer_type.
typedef struct { void *destructors[2]; bool (*supports)(void *, void *, const Tensor *); void *(*traits)(void *, const Tensor *); } Virtuals;

struct Kind {
    const char *(*name)(Kind *);
    Buffer *(*allocate)(Kind *, size_t);
    void *allocate_many;
    size_t (*alignment)(Kind *);
    void *most_bytes;
    size_t (*bytes)(Kind *, const Tensor *);
    void *bytes_of_many, *is_host, *device;
    const Virtuals **object;
};

typedef struct {
    void (*free)(Buffer *);
    void *(*base)(Buffer *);
    enum ggml_status (*init)(Buffer *, Tensor *);
    void *fill;
    void (*set)(Buffer *, Tensor *, const void *, size_t, size_t);
    void *others[9];
} Methods;

// With the mapping from which weights were last loaded.
typedef struct { void *start; uintptr_t source_start, source_end; bool source_is_file; } Memory;
struct Buffer { Methods methods; Kind *kind; Memory *memory; size_t bytes; };

Buffer *(*stock_ggml_backend_buffer_init)(Kind *, Methods, Memory *, size_t);
void *(*stock_ggml_backend_dev_by_type)(int);
// ggml_backend_cpu_get_extra_buffer_types(), which gives a std::vector.
struct { Kind **start, **end, **room; } *(*stock__Z39ggml_backend_cpu_get_extra_buffer_typesv)(void);

static Kind packed;

bool is_packed(const Tensor *weights) { return weights->buffer && ((Buffer *)weights->buffer)->kind == &packed; }

// libllama also reshapes or indexes some weights that it says are for products, but none of these.
static bool is_only_multiplied(const char *name) {
    static const char *const names[] = {
        "output", "token_embd", "attn_q", "attn_k", "attn_v", "attn_qkv", "attn_gate", "attn_output", "attn_q_a",
        "attn_q_b", "attn_kv_a_mqa", "attn_kv_b", "ffn_gate", "ffn_up", "ffn_down", "ffn_gate_exps", "ffn_up_exps",
        "ffn_gate_up_exps", "ffn_down_exps", "ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp", "ssm_in", "ssm_out",
    };
    char role[GGML_MAX_NAME] = "";
    if (!sscanf(name, "blk.%*d.%[^.]", role)) sscanf(name, "%[^.]", role);
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) if (!strcmp(role, names[i])) return true;
    return false;
}

// libllama asks with a trial product, to choose each weight's buffer.
static bool supports(void *self, void *device, const Tensor *node) {
    const Tensor *weights = node->src[0];
    return (node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID) && is_packed(weights)
        && (hearthgate_instructions || weights->data) && FORMATS[weights->type].bytes && weights->ne[0] % PART == 0
        && is_product(node) && is_only_multiplied(weights->name);
}

// Packed weights have no other kernels than the table's.
static void *no_traits(void *self, const Tensor *node) { return NULL; }

static const char *name(Kind *kind) { return "CPU_PACKED"; }
static size_t alignment(Kind *kind) { return LINE; }
static size_t bytes(Kind *kind, const Tensor *t) { return GGML_PAD(t->ne[1], STRIP) * t->nb[1] * t->ne[2] * t->ne[3]; }
static void *base(Buffer *buffer) { return buffer->memory->start; }
static void release(Buffer *buffer) { munmap(buffer->memory->start, buffer->bytes), free(buffer->memory); }

static enum ggml_status init(Buffer *buffer, Tensor *tensor) {
    if (tensor->view_src) fprintf(stderr, "%s is packed, and cannot be viewed; set HEARTHGATE_KERNELS=off\n", tensor->view_src->name), abort();
    return GGML_STATUS_SUCCESS;
}

static bool is_mapped_file(Memory *memory, uintptr_t address) {
    if (memory->source_start <= address && address < memory->source_end) return memory->source_is_file;
    FILE *maps = fopen("/proc/self/maps", "r");
    char access[5] = "";
    bool is_found = false;
    while (maps && !is_found && fscanf(maps, "%lx-%lx %4s%*[^\n]", &memory->source_start, &memory->source_end, access) == 3)
        is_found = memory->source_start <= address && address < memory->source_end;
    if (maps) fclose(maps);
    return memory->source_is_file = is_found && !strcmp(access, "r--s");
}

static void set(Buffer *buffer, Tensor *tensor, const void *data, size_t offset, size_t size) {
    uint8_t *to = tensor->data;
    for (int64_t matrix = 0; matrix < tensor->ne[2]; matrix++)
        for (int64_t row = 0; row < tensor->ne[1]; row += STRIP, to += STRIP * tensor->nb[1])
            pack_strip(tensor->type, to, (uint8_t *)data + matrix * tensor->nb[2] + row * tensor->nb[1], tensor->nb[1],
                       least(STRIP, tensor->ne[1] - row), tensor->nb[1]);
    // The file's pages go as the packed ones come, so that the model is never held twice.
    uintptr_t into_page = (uintptr_t)data % getpagesize();
    if (is_mapped_file(buffer->memory, (uintptr_t)data)) madvise((char *)data - into_page, size + into_page, MADV_DONTNEED);
}

static Buffer *allocate(Kind *kind, size_t size) {
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return NULL;
    madvise(start, size, MADV_HUGEPAGE);
    Memory *memory = calloc(1, sizeof *memory);
    memory->start = start;
    return stock_ggml_backend_buffer_init(kind, (Methods){release, base, init, .set = set}, memory, size);
}

// Puts it first among the CPU's kinds of buffer. ggml copies that list when it is first asked for it.
void hearthgate_offer_buffer(void) {
    static const Virtuals virtuals = {.supports = supports, .traits = no_traits}, *object = &virtuals;
    packed = (Kind){name, allocate, .alignment = alignment, .bytes = bytes, .device = stock_ggml_backend_dev_by_type(0), &object};
    __auto_type kinds = stock__Z39ggml_backend_cpu_get_extra_buffer_typesv();
    size_t count = kinds->end - kinds->start;
    kinds->start = realloc(kinds->start, (count + 1) * sizeof(Kind *));
    memmove(kinds->start + 1, kinds->start, count * sizeof(Kind *));
    kinds->start[0] = &packed, kinds->end = kinds->room = kinds->start + count + 1;
}
