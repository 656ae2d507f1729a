// Attention for answers. One token has too few queries to fill a panel, so vectors run along the
// head. Memory is the limit, so a thread takes all heads of some keys, which lie together.
#pragma once

#include "model.h"

// A token's keys are cut into parts by their number alone, so that no batch changes its sums.
enum { KEYS_IN_A_PART = 128, KEYS = 16 };

typedef struct {
    int64_t start, length, parts;
} Context;

INLINE Context context_of(const Step *s, int64_t sequence, int64_t window) {
    if (s->query_starts[sequence + 1] - s->query_starts[sequence] > 1) return (Context){0};
    int64_t end = s->context_ends[sequence], length = window ? least(window, end) : end;
    return (Context){end - length, length, least(PARTS, ceiling(length, KEYS_IN_A_PART))};
}

// Adding up one vector's lanes is slow, so that is done for all of the keys together.
INLINE void score(const Model *m, const float *query, const int64_t *places, int64_t column,
                  float *scores) {
    _Alignas(Row) float products[2][KEYS * PIECE];
#pragma GCC unroll 16
    for (int k = 0; k < KEYS; k++) {
        Piece sum = {0};
        EACH_PIECE sum +=
            ((const Piece *)query)[i] * read_piece(m->cache + places[k] + column + i * PIECE);
        ((Piece *)products[0])[k] = sum;
    }
    int from = 0;
#pragma GCC unroll 4
    for (int width = PIECE / 2; width; width /= 2, from = !from)
        for (int i = 0; i < KEYS * width; i++)
            products[!from][i] = products[from][2 * i] + products[from][2 * i + 1];
    for (int k = 0; k < KEYS; k++) scores[k] = products[from][k] * m->scale;
}

// Takes `count` more keys into one head's running softmax. The places after them repeat the last.
INLINE void add_keys(const Model *m, Partial *result, const float *query, const int64_t *places,
                     int count, int64_t column, const char *upcoming, int64_t bytes_per_key) {
    float weights[KEYS], largest = result->largest, total = 0;
    score(m, query, places, column, weights);
#pragma omp simd reduction(max : largest)
    for (int k = 0; k < KEYS; k++) largest = weights[k] > largest ? weights[k] : largest;
#pragma omp simd reduction(+ : total)
    for (int k = 0; k < KEYS; k++)
        total += weights[k] = exp_negative(weights[k] - largest) * (k < count);
    float fade = largest == result->largest ? 1 : exp_negative(result->largest - largest);
    Piece sums[PIECES];
    EACH_PIECE sums[i] = ((Piece *)result->sums)[i] * fade;
    for (int k = 0; k < count; k++) {
        prefetch(upcoming + k * bytes_per_key, bytes_per_key);
        const CacheItem *value = m->cache + places[k] + m->kv_heads * HEAD_SIZE + column;
        EACH_PIECE sums[i] += weights[k] * read_piece(value + i * PIECE);
    }
    EACH_PIECE((Piece *)result->sums)[i] = sums[i];
    result->largest = largest, result->total = result->total * fade + total;
}

static void attend_part(const Model *m, int64_t layer, const int64_t *block_table,
                        const float *queries, int64_t first, int64_t end, Partial *results) {
    int64_t group = m->heads / m->kv_heads, places[2 * KEYS];
    int64_t share = ceiling(2 * HEAD_SIZE * sizeof(CacheItem), group);  // of a token, for a head
    for (int64_t head = 0; head < m->heads; head++) results[head] = (Partial){.largest = UNSEEN};
    for (int count; first < end; first += count) {
        count = least(KEYS - first % KEYS, end - first);  // so the next ones usually fill a block
        int known = least(count + 1, end - first);
        find_places(m, layer, block_table, first, known, places);
        const char *upcoming = (const char *)(m->cache + places[known - 1]);
        for (int k = count; k < KEYS; k++) places[k] = places[count - 1];
        for (int64_t head = 0, column = 0; head < m->heads; column += HEAD_SIZE)
            for (int64_t last = head + group; head < last; head++)
                add_keys(m, results + head, queries + head * HEAD_SIZE, places, count, column,
                         upcoming + head * KEYS * share, known > count ? share : 0);
    }
}

static void join_parts(const Partial *first, int64_t parts, int64_t stride, float *output) {
    float largest = UNSEEN, total = 0, sums[HEAD_SIZE] = {0};
    const Partial *end = first + parts * stride;
    for (const Partial *each = first; each < end; each += stride)
        largest = each->largest > largest ? each->largest : largest;
    for (const Partial *each = first; each < end; each += stride) {
        float weight = exp_negative(each->largest - largest);
        total += weight * each->total;
        for (int i = 0; i < HEAD_SIZE; i++) sums[i] += weight * each->sums[i];
    }
    for (int i = 0; i < HEAD_SIZE; i++) output[i] = sums[i] / total;
}

// For each sequence that has one new token: reads its queries from `wide`, and writes `narrow`.
static void attend_tokens(const Model *m, const Step *s, int64_t index) {
    const Layer *layer = &m->layers[index];
    int64_t most_parts = least(PARTS, ceiling(s->table_width * m->block_size, KEYS_IN_A_PART));
#pragma omp for collapse(2) schedule(dynamic)
    for (int64_t sequence = 0; sequence < s->sequences; sequence++) {
        for (int64_t part = 0; part < most_parts; part++) {
            Context c = context_of(s, sequence, layer->window);
            if (part >= c.parts) continue;
            attend_part(m, index, s->block_tables + sequence * s->table_width,
                        s->wide + s->query_starts[sequence] * layer->qkv.outputs,
                        c.start + c.length * part / c.parts,
                        c.start + c.length * (part + 1) / c.parts,
                        s->partials + (sequence * most_parts + part) * m->heads);
        }
    }
#pragma omp for
    for (int64_t sequence = 0; sequence < s->sequences; sequence++) {
        int64_t parts = context_of(s, sequence, layer->window).parts;
        float *outputs = s->narrow + s->query_starts[sequence] * layer->output.inputs;
        for (int64_t head = 0; parts && head < m->heads; head++)
            join_parts(s->partials + sequence * most_parts * m->heads + head, parts, m->heads,
                       outputs + head * HEAD_SIZE);
    }
}
