// Attention that reads the paged pool in place, some keys at a time, with a running softmax.
#pragma once

#include "model.h"
#include "softmax.h"

enum { KEYS_AHEAD = 8 };  // that are being fetched

// One sequence's queries that share one KV head in one layer. They are numbered by token, and then
// by head.
typedef struct {
    const Model *model;
    const int64_t *block_table;
    const float *queries;
    float *outputs;
    int64_t layer, kv_head, group, first_position, count;
    int32_t window;
} Task;

static const float *query_of(const Task *t, int64_t number) {
    int64_t width = t->model->layers[t->layer].qkv.outputs;
    return t->queries + number / t->group * width + number % t->group * HEAD_SIZE;
}

static float *output_of(const Task *t, int64_t number) {
    int64_t head = number / t->group * t->model->heads + number % t->group;
    return t->outputs + head * HEAD_SIZE;
}

static int64_t first_seen(const Task *t, int64_t position) {
    return position < t->window ? 0 : position + 1 - t->window;
}

// The place of a token's key. Its value is `kv_heads` heads further on.
INLINE int64_t place_of(const Task *t, int64_t position) {
    int32_t block_size = t->model->block_size, at = position;
    return entry(t->model, t->layer, t->block_table[at / block_size], at % block_size) + t->kv_head * HEAD_SIZE;
}

INLINE void prefetch_head(const Model *m, int64_t place) {
    prefetch(m->cache + place * m->cache_item_size, HEAD_SIZE * m->cache_item_size);
}

// An answer's one token has too few queries to fill a panel, so its vectors run along the head.
// Its keys are cut into PARTS, since a model may have fewer KV heads than the processor has cores.
static void attend_part(const Task *t, int64_t part, Partial *results) {
    const Model *m = t->model;
    int64_t start = first_seen(t, t->first_position), length = t->first_position + 1 - start;
    int64_t parts = least(PARTS, ceiling(length, KEYS_AT_ONCE)), to_value = m->kv_heads * HEAD_SIZE;
    int64_t end = start + length * least(part + 1, parts) / parts;
    for (int64_t head = 0; head < t->group; head++) results[head * PARTS] = (Partial){.largest = UNSEEN};
    for (int64_t first = start + length * part / parts; first < end; first += KEYS_AT_ONCE) {
        int64_t count = least(KEYS_AT_ONCE, end - first), places[KEYS_AT_ONCE];
        float scores[t->group][KEYS_AT_ONCE], key[HEAD_SIZE], value[HEAD_SIZE];
        for (int64_t k = 0; k < count; k++) {
            places[k] = place_of(t, first + k);
            if (k < KEYS_AHEAD) prefetch_head(m, places[k]);
        }
        for (int64_t k = 0; k < count; k++) {
            if (k + KEYS_AHEAD < count) prefetch_head(m, places[k + KEYS_AHEAD]);
            prefetch_head(m, places[k] + to_value);
            read_cache(m, places[k], key, HEAD_SIZE);
            for (int64_t head = 0; head < t->group; head++)
                scores[head][k] = dot(t->queries + head * HEAD_SIZE, key, HEAD_SIZE) * m->scale;
        }
        for (int64_t head = 0; head < t->group; head++) {
            Partial *result = results + head * PARTS;
            float *weights = scores[head], largest = result->largest, sums[HEAD_SIZE];
#pragma omp simd reduction(max : largest)
            for (int64_t k = 0; k < count; k++) largest = weights[k] > largest ? weights[k] : largest;
            float fade = exp_negative(result->largest - largest), total = result->total * fade;
            for (int64_t k = 0; k < count; k++) weights[k] = exp_negative(weights[k] - largest);
            for (int i = 0; i < HEAD_SIZE; i++) sums[i] = result->sums[i] * fade;
            for (int64_t k = 0; k < count; k++) {
                read_cache(m, places[k] + to_value, value, HEAD_SIZE);
                for (int i = 0; i < HEAD_SIZE; i++) sums[i] += weights[k] * value[i];
                total += weights[k];
            }
            memcpy(result->sums, sums, sizeof sums);
            result->largest = largest, result->total = total;
        }
    }
}

static void join_parts(const Partial *parts, float *output) {
    float largest = UNSEEN, total = 0, sums[HEAD_SIZE] = {0};
    for (int part = 0; part < PARTS; part++)
        largest = parts[part].largest > largest ? parts[part].largest : largest;
    for (int part = 0; part < PARTS; part++) {
        float weight = exp_negative(parts[part].largest - largest);
        total += weight * parts[part].total;
        for (int i = 0; i < HEAD_SIZE; i++) sums[i] += weight * parts[part].sums[i];
    }
    for (int i = 0; i < HEAD_SIZE; i++) output[i] = sums[i] / total;
}

static void attend_panel(const Task *t, int64_t first_query) {
    int64_t size = HEAD_SIZE, lanes = least(PANEL, t->count - first_query), count;
    int32_t position[PANEL];
    _Alignas(Row) Row queries[size], sums[size];
    QueryPanel panel = {.queries = queries, .sums = sums, .size = size};
    for (int64_t lane = 0; lane < PANEL; lane++) {
        int64_t number = first_query + least(lane, lanes - 1);  // spare lanes repeat the last
        set_query(&panel, lane, query_of(t, number), t->model->scale);
        position[lane] = t->first_position + number / t->group;
    }
    int64_t end = position[PANEL - 1] + 1;
    for (int64_t first = first_seen(t, position[0]); first < end; first += count) {
        _Alignas(Row) float keys[KEYS_AT_ONCE * size], values[KEYS_AT_ONCE * size];
        count = least(KEYS_AT_ONCE, end - first);
        for (int64_t k = 0; k < count; k++) {
            int64_t place = place_of(t, first + k);
            read_cache(t->model, place, keys + k * size, size);
            read_cache(t->model, place + t->model->kv_heads * size, values + k * size, size);
        }
        score_keys(&panel, keys, count);
        for (int32_t k = 0; k < count; k++) EACH_LANE {
            uint32_t back = position[lane] - ((int32_t)first + k);  // huge for a later key
            panel.scores[k][lane] = back < (uint32_t)t->window ? panel.scores[k][lane] : UNSEEN;
        }
        add_values(&panel, values, count);
    }
    for (int64_t lane = 0; lane < lanes; lane++)
        get_output(&panel, lane, output_of(t, first_query + lane));
}

// Reads the queries from `wide`, and writes `narrow`.
static void attend(const Model *m, const Step *s, int64_t index) {
    const Layer *layer = &m->layers[index];
    int64_t group = m->heads / m->kv_heads;
    for (int64_t sequence = 0; sequence < s->sequences; sequence++) {
        int64_t start = s->query_starts[sequence], tokens = s->query_starts[sequence + 1] - start;
        int64_t panels = tokens == 1 ? PARTS : ceiling(tokens * group, PANEL);
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (int64_t kv_head = 0; kv_head < m->kv_heads; kv_head++) {
            for (int64_t panel = 0; panel < panels; panel++) {
                int64_t column = kv_head * group * HEAD_SIZE;
                Task task = {
                    .model = m,
                    .block_table = s->block_tables + sequence * s->table_width,
                    .queries = s->wide + start * layer->qkv.outputs + column,
                    .outputs = s->narrow + start * layer->output.inputs + column,
                    .layer = index,
                    .kv_head = kv_head,
                    .group = group,
                    .first_position = s->context_ends[sequence] - tokens,
                    .count = tokens * group,
                    .window = layer->window ? layer->window : INT32_MAX,
                };
                Partial *partials = s->partials + (sequence * m->heads + kv_head * group) * PARTS;
                if (tokens == 1) attend_part(&task, panel, partials + panel);
                else attend_panel(&task, panel * PANEL);
            }
        }
    }
#pragma omp barrier
#pragma omp for collapse(2)
    for (int64_t sequence = 0; sequence < s->sequences; sequence++) {
        for (int64_t head = 0; head < m->heads; head++) {
            int64_t start = s->query_starts[sequence];
            if (s->query_starts[sequence + 1] - start == 1)
                join_parts(s->partials + (sequence * m->heads + head) * PARTS,
                           s->narrow + (start * m->heads + head) * HEAD_SIZE);
        }
    }
}
