// What a step works on. structures.py mirrors these structs.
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
    float *cache;  // [blocks][layers][block size][key, value][KV heads][head size]
    int64_t layer_count, block_size, heads, kv_heads, head_size;
    float epsilon, scale;
} Model;

typedef struct {
    float *hidden;
    const float *cos, *sin, *deepstack;
    const int64_t *slots, *block_tables, *query_starts, *context_ends;
    const int64_t *image_indices, *logit_indices;
    float *narrow, *wide;  // scratch: a linear layer's inputs, and its outputs
    float *logits;
    int64_t tokens, sequences, table_width, image_tokens, deepstack_depth, logit_count;
} Step;

// A token's keys in one layer. Its values follow them.
static float *entry(const Model *m, int64_t layer, int64_t block, int64_t offset) {
    int64_t index = (block * m->layer_count + layer) * m->block_size + offset;
    return m->cache + index * 2 * m->kv_heads * m->head_size;
}
