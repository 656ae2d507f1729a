// Adds LoRA adapters' updates to a linear layer's outputs. Every thread of a team calls it.
#pragma once

#include "linear.h"

// Those of a layer: q, k, v, o, gate, up and down.
enum { QKV = 0, OUTPUT = 3, GATE_UP = 4, DOWN = 6, LAYER_UPDATES = 7, RANKS_AT_ONCE = 4 };

typedef struct {
    const char *rows;  // [rank][inputs + outputs]: a row of A, and then a column of B
    int64_t rank;      // 0 where the adapter leaves the layer alone
    int64_t outputs, first_output, format;
    float scale;
} Update;

// A few tokens of one adapter, which one thread takes through its rows in one pass.
typedef struct {
    const Update *updates;  // [layers][LAYER_UPDATES]
    int64_t first, count;   // in the step's list of adapted tokens
} TokenGroup;

typedef struct {
    const TokenGroup *groups;
    const int64_t *tokens;
    int64_t group_count;
} Adapters;

// One row as floats: itself, or a copy in `buffer`, which has room for a vector more.
static const float *float_row(const Update *u, int64_t index, int64_t width, float *buffer) {
    if (u->format == FLOAT32) return (const float *)u->rows + index * width;
    const uint16_t *row = (const uint16_t *)u->rows + index * width;
    if (u->format == BFLOAT16) {
        for (int64_t i = 0; i < width; i++)
            buffer[i] = (FloatBits){.bits = (uint32_t)row[i] << 16}.value;
        return buffer;
    }
    int64_t whole = width / LANES;
    uint16_t rest[LANES] = {0};
    memcpy(rest, row + whole * LANES, width % LANES * sizeof *row);
    for (int64_t v = 0; v < whole; v++) ((Vector *)buffer)[v] = load_halves(row, v);
    ((Vector *)buffer)[whole] = load_halves(rest, 0);
    return buffer;
}

// Past the last rank, `rows` repeats one whose `scales` entry is 0.
INLINE void add_ranks(const float *rows[], const float scales[], const float *in, int64_t inputs,
                      float *restrict out, int64_t outputs) {
    const float *a = rows[0], *b = rows[1], *c = rows[2], *d = rows[3];
    float p = 0, q = 0, r = 0, s = 0;
#pragma omp simd reduction(+ : p, q, r, s)
    for (int64_t i = 0; i < inputs; i++)
        p += a[i] * in[i], q += b[i] * in[i], r += c[i] * in[i], s += d[i] * in[i];
    p *= scales[0], q *= scales[1], r *= scales[2], s *= scales[3];
    a += inputs, b += inputs, c += inputs, d += inputs;
#pragma omp simd
    for (int64_t i = 0; i < outputs; i++) out[i] += p * a[i] + q * b[i] + r * c[i] + s * d[i];
}

static void add_update(const Update *u, const Linear *layer, const int64_t *tokens, int64_t count,
                       const float *in, float *out) {
    int64_t width = layer->inputs + u->outputs;
    float buffers[RANKS_AT_ONCE][u->format == FLOAT32 ? 1 : width + LANES];
    for (int64_t first = 0; first < u->rank; first += RANKS_AT_ONCE) {
        const float *rows[RANKS_AT_ONCE];
        float scales[RANKS_AT_ONCE];
        for (int at = 0; at < RANKS_AT_ONCE; at++) {
            rows[at] = float_row(u, least(first + at, u->rank - 1), width, buffers[at]);
            scales[at] = first + at < u->rank ? u->scale : 0;
        }
        for (int64_t at = 0; at < count; at++)
            add_ranks(rows, scales, in + tokens[at] * layer->inputs, layer->inputs,
                      out + tokens[at] * layer->outputs + u->first_output, u->outputs);
    }
}

// `layer` stacks the `parts` projections whose updates begin at `first`.
static void adapt(const Adapters *adapters, const Linear *layer, int64_t first, int64_t parts,
                  const float *in, float *out) {
    if (!adapters->group_count) return;
#pragma omp for collapse(2) schedule(guided)
    for (int64_t at = 0; at < adapters->group_count; at++) {
        for (int64_t part = 0; part < parts; part++) {
            const TokenGroup *group = &adapters->groups[at];
            add_update(&group->updates[first + part], layer, adapters->tokens + group->first,
                       group->count, in, out);
        }
    }
}
