// Attention for answers. One token has too few queries to fill a panel, so vectors run along the
// head. Memory is the limit, so a thread takes all heads of some keys, which lie together.
//
// Keys are grouped by their positions alone, so no batch and no draft changes a token's sums.
#pragma once

#include "model.h"

// How many queries' sums fit in the registers beside a value.
enum { FITTING = VECTORS * MOST_ROWS / PIECES, TILE = FITTING > 6 ? 6 : FITTING ? FITTING : 1 };

#define EACH_KEY _Pragma("omp simd") for (int k = 0; k < KEYS; k++)

// One head of one token, while it reads a group of keys.
typedef struct {
    const float *values;
    Partial *result;
    int64_t first, end;  // the positions that it sees
    float weights[KEYS];
} Query;

// Where some keys lie, and what to bring into the cache meanwhile.
typedef struct {
    const CacheItem *entries[KEYS];  // one that no query sees repeats its neighbour
    int64_t position;                // of the first
    const char *upcoming;
    int64_t upcoming_bytes;  // for each key and tile
} KeyGroup;

INLINE int64_t window_start(int64_t end, int64_t window) {
    return window && end > window ? end - window : 0;
}

// Adding up one vector's lanes is slow, so that is done for all of the keys together.
INLINE void score(const Model *m, Query *q, const KeyGroup *g, int64_t column) {
    _Alignas(Row) float products[2][KEYS * PIECE];
    Piece query[PIECES];
    EACH_PIECE query[i] = ((const Piece *)q->values)[i];
#pragma GCC unroll 16
    for (int k = 0; k < KEYS; k++) {
        Piece sum = {0};
        EACH_PIECE sum += query[i] * read_piece(g->entries[k] + column + i * PIECE);
        ((Piece *)products[0])[k] = sum;
    }
    int from = 0;
#pragma GCC unroll 4
    for (int width = PIECE / 2; width; width /= 2, from = !from)
        for (int i = 0; i < KEYS * width; i++)
            products[!from][i] = products[from][2 * i] + products[from][2 * i + 1];
    int first = q->first - g->position, end = q->end - g->position;
    EACH_KEY q->weights[k] = (k >= first) & (k < end) ? products[from][k] * m->scale : UNSEEN;
}

// Takes the scores into the running softmax, which turns them into weights.
INLINE void weigh(Query *q) {
    Partial *result = q->result;
    float largest = result->largest;
#pragma omp simd reduction(max : largest)
    for (int k = 0; k < KEYS; k++) largest = q->weights[k] > largest ? q->weights[k] : largest;
    if (largest != result->largest) {
        float fade = exp_negative(result->largest - largest);
        EACH_PIECE((Piece *)result->sums)[i] *= fade;
        EACH_KEY result->totals[k] *= fade;
        result->largest = largest;
    }
    EACH_KEY result->totals[k] += q->weights[k] =
        exp_negative(q->weights[k] - largest) * (q->weights[k] != UNSEEN);
}

// `rows` is a constant wherever this is inlined, so the sums stay in registers.
INLINE void add_weighted(Query *queries, int rows, KeyGroup *g, int64_t column) {
    Piece sums[TILE][PIECES];
    EACH_ROW EACH_PIECE sums[row][i] = ((Piece *)queries[row].result->sums)[i];
    for (int k = 0; k < KEYS; k++) {
        prefetch(g->upcoming + k * g->upcoming_bytes, g->upcoming_bytes);
        EACH_PIECE {
            Piece value = read_piece(g->entries[k] + column + i * PIECE);
            EACH_ROW sums[row][i] += queries[row].weights[k] * value;
        }
    }
    g->upcoming += KEYS * g->upcoming_bytes;
    EACH_ROW EACH_PIECE((Piece *)queries[row].result->sums)[i] = sums[row][i];
}

// For the queries that share the KV head at `column`.
static void attend_group(const Model *m, Query *queries, int count, KeyGroup *g, int64_t column) {
    for (int at = 0; at < count; at++) score(m, queries + at, g, column);
    for (int at = 0; at < count; at++) weigh(queries + at);
    column += m->kv_heads * HEAD_SIZE;
    for (int at = 0; at < count; at += TILE) {
        switch (least(TILE, count - at)) {
#define TILE_OF(n) case n: if (n <= TILE) add_weighted(queries + at, n, g, column); break;
            TILE_OF(1) TILE_OF(2) TILE_OF(3) TILE_OF(4) TILE_OF(5) TILE_OF(6)
        }
    }
}

INLINE Partial *results_of(const Model *m, const Step *s, int64_t sequence, int64_t part) {
    int64_t before = s->partial_starts[sequence] + part * answer_tokens(s, sequence);
    return s->partials + before * m->heads;
}

static void attend_part(const Model *m, const Step *s, int64_t index, int64_t sequence,
                        int64_t part) {
    const Layer *layer = &m->layers[index];
    int64_t tokens = answer_tokens(s, sequence), before = s->context_ends[sequence] - tokens;
    int64_t first = window_start(before + 1, layer->window);
    int64_t end = least((part + 1) * KEYS_IN_A_PART, before + tokens);
    if (first < part * KEYS_IN_A_PART) first = part * KEYS_IN_A_PART;
    if (!tokens || first >= end) return;

    int64_t group = m->heads / m->kv_heads, count = tokens * group;
    Query queries[m->kv_heads][count];
    for (int64_t token = 0; token < tokens; token++) {
        const float *own = s->wide + (s->query_starts[sequence] + token) * layer->qkv.outputs;
        int64_t seen = before + token + 1;
        for (int64_t head = 0; head < m->heads; head++) {
            Partial *result = results_of(m, s, sequence, part) + token * m->heads + head;
            *result = (Partial){.largest = UNSEEN};
            queries[head / group][token * group + head % group] =
                (Query){own + head * HEAD_SIZE, result, window_start(seen, layer->window), seen};
        }
    }
    int64_t places[KEYS_IN_A_PART];
    find_places(m, index, s->block_tables + sequence * s->table_width, first, end - first, places);
    int64_t share = ceiling(2 * HEAD_SIZE * sizeof(CacheItem), ceiling(count, TILE));
    for (int64_t position = first - first % KEYS; position < end; position += KEYS) {
        KeyGroup g = {.position = position, .upcoming_bytes = position + KEYS < end ? share : 0};
        for (int64_t k = 0, at = position - first; k < KEYS; k++, at++)
            g.entries[k] = m->cache + places[at < 0 ? 0 : least(at, end - first - 1)];
        g.upcoming = (const char *)(m->cache + places[least(position + KEYS, end - 1) - first]);
        for (int64_t kv_head = 0; kv_head < m->kv_heads; kv_head++)
            attend_group(m, queries[kv_head], count, &g, kv_head * HEAD_SIZE);
    }
}

static void join_parts(const Partial *first, const Partial *end, int64_t stride, float *output) {
    float largest = UNSEEN, total = 0, totals[KEYS] = {0}, sums[HEAD_SIZE] = {0};
    for (const Partial *each = first; each < end; each += stride)
        largest = each->largest > largest ? each->largest : largest;
    for (const Partial *each = first; each < end; each += stride) {
        float weight = exp_negative(each->largest - largest);
        EACH_KEY totals[k] += weight * each->totals[k];
        for (int i = 0; i < HEAD_SIZE; i++) sums[i] += weight * each->sums[i];
    }
    for (int k = 0; k < KEYS; k++) total += totals[k];
    for (int i = 0; i < HEAD_SIZE; i++) output[i] = sums[i] / total;
}

// For each answer: reads its queries from `wide`, and writes `narrow`.
static void attend_tokens(const Model *m, const Step *s, int64_t index) {
    const Layer *layer = &m->layers[index];
    int64_t most_parts = ceiling(s->table_width * m->block_size, KEYS_IN_A_PART);
#pragma omp for collapse(2) schedule(dynamic)
    for (int64_t sequence = 0; sequence < s->sequences; sequence++)
        for (int64_t part = 0; part < most_parts; part++) attend_part(m, s, index, sequence, part);
#pragma omp for collapse(2)
    for (int64_t sequence = 0; sequence < s->sequences; sequence++) {
        for (int64_t head = 0; head < m->heads; head++) {
            int64_t tokens = answer_tokens(s, sequence);
            for (int64_t token = 0; token < tokens; token++) {
                int64_t seen = s->context_ends[sequence] - tokens + token + 1;
                int64_t first = window_start(seen, layer->window) / KEYS_IN_A_PART;
                int64_t row = s->query_starts[sequence] + token;
                join_parts(results_of(m, s, sequence, first) + token * m->heads + head,
                           results_of(m, s, sequence, ceiling(seen, KEYS_IN_A_PART)),
                           tokens * m->heads,
                           s->narrow + row * layer->output.inputs + head * HEAD_SIZE);
            }
        }
    }
}
