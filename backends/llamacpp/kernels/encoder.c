// The stages of a BERT encoder, over texts that lie end to end. `encoders/stages.py` chains them.
//
// Weights are packed once, as the model loads, and only the instructions that packed them can read them.
// Biases, activations and residuals are applied as a product's sums are written.

#include "attention_many.h"
#include "encoder_bytes.h"

#if defined __AMX_TILE__
#define EXPORTED(name) hearthgate_##name##_amx
#elif defined __AVX512F__
#define EXPORTED(name) hearthgate_##name##_avx512
#else
#define EXPORTED(name) hearthgate_##name##_avx2
#endif
// As ggml calls a custom operation.
#define STAGE(name, Type) void EXPORTED(name)(Tensor *node, const Tensor *source, int number, int threads, const Type *stage)

// A thread takes up to BLOCK tokens through the weights at once, and reads all the weights if it has ENOUGH tokens.
enum { BLOCK = 256, ENOUGH = 96 };
// After each row of cells, so that rows do not all fall in the same sets of the cache.
enum { GAP = 16 };

typedef struct {
    // `starts` has one more entry than there are texts.
    const int32_t *ids, *positions, *starts;
    char *scratch;
    size_t scratch_step;
    int tokens, texts;
} Batch;

typedef struct {
    const Batch *batch;
    const char *words;
    const float *positions;
    float *output;
    int width, type;
} Lookup;

typedef struct {
    const Batch *batch;
    float *states;
    const float *weights, *bias;
    int width;
    float epsilon;
} Norm;

enum { WRITE, ADD, ACTIVATE };

typedef struct {
    const Batch *batch;
    const float *input;
    float *output;
    // For each SIDE outputs, a row of SIDE cells for each cell of the input.
    Cell *weights;
    // For each output. With 8 bits, `excess` is what its sum gains from the inputs' being unsigned.
    float *units;
    int32_t *excess;
    const float *bias;
    int inputs, outputs, ending, bits;
} Linear;

typedef struct {
    const Batch *batch;
    // A token's queries, then its keys, then its values.
    const float *input;
    float *output;
    // For each head, what is added to a score at each distance from -reach to reach, in float16. May be null.
    const uint16_t *biases;
    int heads, size, reach;
} Attention;

size_t EXPORTED(scratch_bytes)(int widest) {
    size_t rows = (BLOCK * (widest / 2 + GAP) + widest) * sizeof(Cell);
    return GGML_PAD(rows > sizeof(Workspace) ? rows : sizeof(Workspace), 64);
}

STAGE(look_up, Lookup) {
    const Batch *batch = stage->batch;
    int width = stage->width;
    Cache words = {.type = stage->type, .size = width};
    for (int64_t t = batch->tokens * number / threads; t < batch->tokens * (number + 1) / threads; t++) {
        float *output = stage->output + t * width;
        for (int block = 0; block < width / 32; block++)
            read_block(&words, stage->words + batch->ids[t] * bytes_of(words.type, width), block, output + 32 * block);
        for (int at = 0; at < width; at += LANES) FLOATS(output + at) += FLOATS(stage->positions + batch->positions[t] * width + at);
    }
}

STAGE(normalise, Norm) {
    int64_t width = stage->width, tokens = stage->batch->tokens;
    for (int64_t t = tokens * number / threads; t < tokens * (number + 1) / threads; t++) {
        float *row = stage->states + t * width;
        Floats sums[2] = {0}, squares[2] = {0};
        for (int at = 0; at < width; at += 2 * LANES) EACH(i, 2) sums[i] += FLOATS(row + at + LANES * i);
        float mean = total_of(sums[0] + sums[1]) / width;
        for (int at = 0; at < width; at += 2 * LANES)
            EACH(i, 2) squares[i] += (FLOATS(row + at + LANES * i) - mean) * (FLOATS(row + at + LANES * i) - mean);
        float factor = 1 / sqrtf(total_of(squares[0] + squares[1]) / width + stage->epsilon);
        for (int at = 0; at < width; at += LANES)
            FLOATS(row + at) = (FLOATS(row + at) - mean) * factor * FLOATS(stage->weights + at) + FLOATS(stage->bias + at);
    }
}

// ---- Products

INLINE bool has_quads(const Linear *stage) { return LANES == 16 && stage->bits == 8; }
INLINE int depth_of(const Linear *stage) { return stage->inputs * stage->bits / 32; }

// Writes row `at` of a thread's scratch, which ends with room for a row of floats.
static float narrow_row(const Linear *stage, const float *row, Cell *scratch, int at, int offset) {
    int step = depth_of(stage) + GAP;
    if (!has_quads(stage)) return narrow(row, stage->inputs, scratch + at * step);
    return narrow_to_bytes(row, stage->inputs, scratch + at * step, offset, (float *)(scratch + BLOCK * step));
}

// `rows` has a row of floats for each output.
void EXPORTED(pack)(const Linear *stage, const float *rows) {
    int depth = depth_of(stage);
    Cell *cells = (Cell *)stage->batch->scratch;
    for (int64_t first = 0; first < stage->outputs; first += SIDE) {
        for (int r = 0; r < SIDE; r++) {
            stage->units[first + r] = narrow_row(stage, rows + (first + r) * stage->inputs, cells, r, 0);
            int32_t sum = 0;
            for (int at = 0; has_quads(stage) && at < stage->inputs; at++) sum += ((int8_t *)(cells + r * (depth + GAP)))[at];
            stage->excess[first + r] = 128 * sum;
        }
        transpose_cells(cells, depth + GAP, stage->weights + first * depth, SIDE, SIDE, depth);
    }
}

// The logistic function of a polynomial, which is within 0.00003 of GELU by the error function.
INLINE Floats gelu(Floats x) {
    Floats square = smaller(all(50), x * x);
    Floats exponent = x * ((square * 0.00101426f - 0.10677573f) * square - 2.30112134f);
    return x * reciprocal(1 + power_of_two(smaller(all(120), exponent)));
}

static void write_sums(const Linear *stage, const Cell *sums, const float *units, int rows, int64_t token, int first) {
    Floats bias[SPAN], own_units[SPAN];
    EACH(i, SPAN) bias[i] = FLOATS(stage->bias + first + LANES * i), own_units[i] = FLOATS(stage->units + first + LANES * i);
    int64_t step = stage->outputs, ending = stage->ending, quads = has_quads(stage);
    const int32_t *excess = stage->excess + first;
    float *output = stage->output + token * step + first;
    for (int r = 0; r < rows; r++, output += step) EACH(i, SPAN) {
        Floats sum = sums_at(sums + r * SIDE + LANES * i);
        if (quads) sum = floats_of(INTS(sums + r * SIDE + LANES * i) - INTS(excess + LANES * i));
        if (IS_SCALED || quads) sum *= own_units[i] * units[r];
        sum += bias[i];
        if (ending == ACTIVATE) sum = gelu(sum);
        if (ending == ADD) sum += FLOATS(output + LANES * i);
        FLOATS(output + LANES * i) = sum;
    }
}

static void multiply_block(const Linear *stage, Cell *cells, int64_t token, int count, int64_t first, int end) {
    int depth = depth_of(stage), step = depth + GAP;
    float units[BLOCK];
    Cell sums[SIDE * SIDE] __attribute__((aligned(64)));
    for (int r = 0; r < count; r++) units[r] = narrow_row(stage, stage->input + (token + r) * stage->inputs, cells, r, 128);
    size_t part = depth * SIDE * sizeof(Cell) / (padded(count) / SIDE);
    for (; first < end; first += SIDE)
        for (int r = 0; r < count; r += SIDE) {
            int rows = least(SIDE, count - r);
            const Cell *weights = stage->weights + first * depth;
            const char *ahead = (const char *)(weights + SIDE * depth) + r / SIDE * part;
            if (has_quads(stage)) multiply_cells(true, cells + r * step, step, rows, weights, depth, sums, ahead, part);
            else multiply_cells(false, cells + r * step, step, rows, weights, depth, sums, ahead, part);
            write_sums(stage, sums, units + r, rows, token + r, first);
        }
}

// Threads divide the tokens if there are enough, which keeps a token's numbers on one core, and otherwise the weights.
STAGE(multiply, Linear) {
    int tokens = stage->batch->tokens, groups = threads, panels = stage->outputs / SIDE;
    while (groups > 1 && (threads % groups || tokens < groups * ENOUGH)) groups--;
    int members = threads / groups, group = number / members, member = number % members;
    Cell *cells = (Cell *)(stage->batch->scratch + number * stage->batch->scratch_step);
    begin_products();
    for (int64_t token = (int64_t)tokens * group / groups, end = (int64_t)tokens * (group + 1) / groups, count; token < end; token += count) {
        int left = end - token;
        count = least(left, padded(left / ((left + BLOCK - 1) / BLOCK)));
        multiply_block(stage, cells, token, count, panels * member / members * SIDE, panels * (member + 1) / members * SIDE);
    }
    end_products();
}

// ---- Attention, within each text

static void attend_text(const Attention *stage, Workspace *workspace, int64_t start, int length, int number) {
    int size = stage->size, width = stage->heads * size;
    const float *queries = stage->input + start * 3 * width + number * size;
    Head head = {.columns = length, .scale = 1 / sqrtf(size)};
    head.keys = head.values = (Cache){(const char *)(queries + width), 3 * width * sizeof(float), GGML_TYPE_F32, size};
    head.values.data += width * sizeof(float);
    Row rows[MOST_ROWS];
    for (int first = 0; first < length; first += MOST_ROWS) {
        int count = least(MOST_ROWS, length - first);
        for (int64_t r = 0, t = first; r < count; r++, t++)
            rows[r] = (Row){
                .query = queries + t * 3 * width,
                .mask = stage->biases ? stage->biases + number * (2 * stage->reach + 1) + stage->reach - t : NULL,
                .output = stage->output + (start + t) * width + number * size,
                .largest = LOWEST_SCORE,
            };
        attend_many(workspace, &head, rows, count);
        for (int r = 0; r < count; r++) finish_row(rows + r, size);
    }
}

STAGE(attend, Attention) {
    const Batch *batch = stage->batch;
    Workspace *workspace = (Workspace *)(batch->scratch + number * batch->scratch_step);
    begin_products();
    for (int text = 0; text < batch->texts; text++)
        for (int64_t head = 0, start = batch->starts[text], length = batch->starts[text + 1] - start; head < stage->heads; head++)
            if ((start * stage->heads + head * length) * threads / ((int64_t)batch->tokens * stage->heads) == number)
                attend_text(stage, workspace, start, length, head);
    end_products();
}
