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

INLINE int64_t item_size(Format format) { return format == FLOAT32 ? 4 : 2; }

// `count` values from `start` on, and zeros in the other lanes.
INLINE Vector read_values(const void *array, int64_t start, int64_t count, Format format) {
    Vector bytes = {0};
    memcpy(&bytes, (const char *)array + start * item_size(format), count * item_size(format));
    return format == BFLOAT16 ? load_bfloat16(&bytes) : load(&bytes, 0, format);
}

#define EACH_RANK _Pragma("GCC unroll 4") for (int r = 0; r < RANKS_AT_ONCE; r++)

// A few rows of an update. Past its last rank, that one is repeated with no weight.
typedef struct {
    const char *rows[RANKS_AT_ONCE], *upcoming;
    Vector products[RANKS_AT_ONCE];  // of A's rows and the inputs, lane by lane
    float weights[RANKS_AT_ONCE];    // of B's columns
} Ranks;

INLINE void fetch_ahead(Ranks *ranks, Format format) {
    int64_t bytes = RANKS_AT_ONCE * LANES * item_size(format);
    prefetch(ranks->upcoming, bytes), ranks->upcoming += bytes;
}

INLINE void shrink(Ranks *ranks, const float *in, int64_t at, int64_t count, Format format) {
    fetch_ahead(ranks, format);
    Vector values = read_values(in, at, count, FLOAT32);
    EACH_RANK ranks->products[r] += values * read_values(ranks->rows[r], at, count, format);
}

INLINE void expand(Ranks *ranks, float *out, int64_t at, int64_t count, Format format) {
    fetch_ahead(ranks, format);
    Vector sum = read_values(out, at, count, FLOAT32);
    EACH_RANK sum += ranks->weights[r] * read_values(ranks->rows[r], at, count, format);
    memcpy(out + at, &sum, count * sizeof *out);
}

// Takes one token through the ranks from `first` on, and fetches those after them meanwhile.
INLINE void add_ranks(const Update *u, int64_t first, const float *in, int64_t inputs, float *out,
                      Format format) {
    int64_t outputs = u->outputs, row_bytes = (inputs + outputs) * item_size(format), at;
    Ranks ranks = {.upcoming = u->rows + (first + RANKS_AT_ONCE) * row_bytes};
    EACH_RANK ranks.rows[r] = u->rows + least(first + r, u->rank - 1) * row_bytes;
    for (at = 0; at + LANES <= inputs; at += LANES) shrink(&ranks, in, at, LANES, format);
    if (at < inputs) shrink(&ranks, in, at, inputs - at, format);
    EACH_RANK {
        ranks.weights[r] = first + r < u->rank ? u->scale * sum_of_lanes(ranks.products[r]) : 0;
        ranks.rows[r] += inputs * item_size(format);
    }
    for (at = 0; at + LANES <= outputs; at += LANES) expand(&ranks, out, at, LANES, format);
    if (at < outputs) expand(&ranks, out, at, outputs - at, format);
}

static void add_update(const Update *u, const Linear *layer, const int64_t *tokens, int64_t count,
                       const float *in, float *out) {
    for (int64_t first = 0; first < u->rank; first += RANKS_AT_ONCE) {
        for (int64_t at = 0; at < count; at++) {
            const float *from = in + tokens[at] * layer->inputs;
            float *to = out + tokens[at] * layer->outputs + u->first_output;
            if (u->format == FLOAT32) add_ranks(u, first, from, layer->inputs, to, FLOAT32);
            else if (u->format == FLOAT16) add_ranks(u, first, from, layer->inputs, to, FLOAT16);
            else add_ranks(u, first, from, layer->inputs, to, BFLOAT16);
        }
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
