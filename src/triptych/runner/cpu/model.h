// What a step works on. structures.py mirrors these structs.
// The compiler is given HEAD_SIZE, so that a whole head can stay in registers.
#pragma once

#include "linear.h"

typedef struct {
    const float *attention_norm, *mlp_norm;
    const float *query_norm, *key_norm;  // null if the model has none
    Linear qkv, output, gate_up, down;
    int64_t window;
} Layer;

typedef struct {
    const Layer *layers;
    const float *norm;
    Linear head;
    char *cache;  // [blocks][layers][block size][key, value][KV heads][head size]
    int64_t layer_count, block_size, heads, kv_heads;
    int64_t cache_item_size;  // 4 for float32, or 2 for bfloat16
    float epsilon, scale;
} Model;

enum { PARTS = 4 };

// One head's attention to a part of its keys, before the softmax is divided by its total.
typedef struct {
    float sums[HEAD_SIZE], largest, total;
} Partial;

typedef struct {
    float *hidden;
    const float *cos, *sin, *deepstack;
    const int64_t *slots, *block_tables, *query_starts, *context_ends;
    const int64_t *image_indices, *logit_indices;
    float *narrow, *prepared, *wide;  // scratch: a linear layer's inputs twice, and its outputs
    Partial *partials;  // scratch: [sequences][heads][PARTS]
    float *logits;
    int64_t tokens, sequences, table_width, image_tokens, deepstack_depth, logit_count;
} Step;

// The place of a token's keys in one layer. Its values follow them.
INLINE int64_t entry(const Model *m, int64_t layer, int64_t block, int64_t offset) {
    int64_t index = (block * m->layer_count + layer) * m->block_size + offset;
    return index * 2 * m->kv_heads * HEAD_SIZE;
}

INLINE void read_cache(const Model *m, int64_t place, float *restrict out, int64_t count) {
    const uint16_t *narrow = (const uint16_t *)m->cache;
    const float *wide = (const float *)m->cache;
    if (m->cache_item_size == 2)
        for (int64_t i = 0; i < count; i++) out[i] = from_bfloat16(narrow[place + i]);
    else memcpy(out, wide + place, count * sizeof *out);
}

INLINE void write_cache(const Model *m, int64_t place, const float *in, int64_t count) {
    uint16_t *narrow = (uint16_t *)m->cache;
    if (m->cache_item_size == 2)
        for (int64_t i = 0; i < count; i++) narrow[place + i] = to_bfloat16(in[i]);
    else memcpy((float *)m->cache + place, in, count * sizeof *in);
}
