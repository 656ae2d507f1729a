// What a step works on. structures.py mirrors these structs.
// The compiler is given HEAD_SIZE and CACHE_ITEM_SIZE, so that a whole head can stay in registers.
#pragma once

#include "adapters.h"

// A head is read in pieces of the widest vector that divides it.
enum { PIECE = HEAD_SIZE % LANES ? HEAD_SIZE & -HEAD_SIZE : LANES, PIECES = HEAD_SIZE / PIECE };
typedef float Piece __attribute__((vector_size(4 * PIECE), aligned(4), may_alias));

#if CACHE_ITEM_SIZE == 2
typedef uint16_t CacheItem;
INLINE CacheItem to_cache(float x) { return to_bfloat16(x); }
INLINE Piece read_piece(const CacheItem *items) {
    typedef uint16_t Narrow __attribute__((vector_size(2 * PIECE), aligned(2), may_alias));
    typedef uint32_t Wide __attribute__((vector_size(4 * PIECE)));
    return (Piece)(__builtin_convertvector(*(const Narrow *)items, Wide) << 16);
}
#else
typedef float CacheItem;
INLINE CacheItem to_cache(float x) { return x; }
INLINE Piece read_piece(const CacheItem *items) { return *(const Piece *)items; }
#endif

#define EACH_PIECE _Pragma("GCC unroll 32") for (int i = 0; i < PIECES; i++)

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
    CacheItem *cache;  // [blocks][layers][block size][key, value][KV heads][head size]
    int64_t layer_count, block_size, heads, kv_heads;
    float epsilon, scale;
} Model;

enum { KEYS_IN_A_PART = 128, KEYS = 16 };

// One head's attention to a part of its keys, before the softmax is divided by its total.
typedef struct {
    float sums[HEAD_SIZE], totals[KEYS], largest, padding[KEYS - 1];
} Partial;

typedef struct {
    float *hidden;
    const float *cos, *sin, *deepstack;
    const int64_t *slots, *block_tables, *query_starts, *context_ends;
    const int64_t *image_indices, *logit_indices;
    float *narrow, *prepared, *wide;  // scratch: a linear layer's inputs twice, and its outputs
    Partial *partials;  // scratch: for each answer, [parts][tokens][heads]
    const int64_t *partial_starts;  // where each sequence's begin, counting all heads as one
    float *logits;
    int64_t tokens, sequences, table_width, image_tokens, deepstack_depth, logit_count;
    int64_t drafting;  // how many of the first sequences are answers with drafts, or without
    Adapters adapters;
} Step;

// Its tokens that attend one by one. A draft's do, so that each gives just what it would alone.
INLINE int64_t answer_tokens(const Step *s, int64_t sequence) {
    int64_t tokens = s->query_starts[sequence + 1] - s->query_starts[sequence];
    return tokens == 1 || sequence < s->drafting ? tokens : 0;
}

// The place of a token's keys in one layer. Its values follow them.
INLINE int64_t entry(const Model *m, int64_t layer, int64_t block, int64_t offset) {
    int64_t index = (block * m->layer_count + layer) * m->block_size + offset;
    return index * 2 * m->kv_heads * HEAD_SIZE;
}

INLINE void find_places(const Model *m, int64_t layer, const int64_t *block_table, int64_t first,
                        int64_t count, int64_t *places) {
    int64_t block = first / m->block_size, offset = first % m->block_size;
    for (int64_t k = 0; k < count; block++, offset = 0) {
        int64_t place = entry(m, layer, block_table[block], offset);
        for (; offset < m->block_size && k < count; offset++, place += 2 * m->kv_heads * HEAD_SIZE)
            places[k++] = place;
    }
}
