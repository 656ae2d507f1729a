// Attention that reads the paged pool in place, some keys at a time, with a running softmax.
#pragma once

#include "model.h"
#include "softmax.h"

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
    return t->queries + number / t->group * width + number % t->group * t->model->head_size;
}

static float *output_of(const Task *t, int64_t number) {
    int64_t head = number / t->group * t->model->heads + number % t->group;
    return t->outputs + head * t->model->head_size;
}

static int64_t first_seen(const Task *t, int64_t position) {
    return position < t->window ? 0 : position + 1 - t->window;
}

// Copies the keys and values from `first` on as floats, and returns how many there are.
INLINE int64_t gather(const Task *t, int64_t first, int64_t end, float *keys, float *values) {
    const Model *m = t->model;
    int64_t count = least(KEYS_AT_ONCE, end - first), size = m->head_size;
    int64_t places[KEYS_AT_ONCE], to_values = m->kv_heads * size;
    for (int64_t k = 0; k < count; k++) {
        int64_t block = t->block_table[(first + k) / m->block_size];
        places[k] = entry(m, t->layer, block, (first + k) % m->block_size) + t->kv_head * size;
        for (int64_t i = 0; i < size; i += 64 / m->cache_item_size) {
            __builtin_prefetch(m->cache + (places[k] + i) * m->cache_item_size, 0, 2);
            __builtin_prefetch(m->cache + (places[k] + to_values + i) * m->cache_item_size, 0, 2);
        }
    }
    for (int64_t k = 0; k < count; k++) {
        read_cache(m, places[k], keys + k * size, size);
        read_cache(m, places[k] + to_values, values + k * size, size);
    }
    return count;
}

// An answer's one token has too few queries to fill a panel, so its vectors run along the head.
static void attend_token(const Task *t) {
    int64_t size = t->model->head_size, end = t->first_position + 1, count;
    float sums[t->group][size], largest[t->group], total[t->group];
    memset(sums, 0, sizeof sums);
    for (int64_t head = 0; head < t->group; head++) largest[head] = UNSEEN, total[head] = 0;
    for (int64_t first = first_seen(t, t->first_position); first < end; first += count) {
        _Alignas(Row) float keys[KEYS_AT_ONCE][size], values[KEYS_AT_ONCE][size];
        count = gather(t, first, end, *keys, *values);
        for (int64_t head = 0; head < t->group; head++) {
            const float *query = query_of(t, head);
            float scores[KEYS_AT_ONCE], most = largest[head];
            for (int64_t k = 0; k < count; k++) {
                scores[k] = dot(query, keys[k], size) * t->model->scale;
                most = scores[k] > most ? scores[k] : most;
            }
            float fade = exp_negative(largest[head] - most), *sum = sums[head];
            largest[head] = most, total[head] *= fade;
            for (int64_t i = 0; i < size; i++) sum[i] *= fade;
            for (int64_t k = 0; k < count; k++) scores[k] = exp_negative(scores[k] - most);
            for (int64_t k = 0; k < count; k++) {
                total[head] += scores[k];
#pragma omp simd
                for (int64_t i = 0; i < size; i++) sum[i] += scores[k] * values[k][i];
            }
        }
    }
    for (int64_t head = 0; head < t->group; head++)
        for (int64_t i = 0; i < size; i++) output_of(t, head)[i] = sums[head][i] / total[head];
}

static void attend_panel(const Task *t, int64_t first_query) {
    int64_t size = t->model->head_size, lanes = least(PANEL, t->count - first_query), count;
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
        count = gather(t, first, end, keys, values);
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
        int64_t panels = tokens == 1 ? 1 : ceiling(tokens * group, PANEL);
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (int64_t kv_head = 0; kv_head < m->kv_heads; kv_head++) {
            for (int64_t panel = 0; panel < panels; panel++) {
                int64_t column = kv_head * group * m->head_size;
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
                if (tokens == 1) attend_token(&task);
                else attend_panel(&task, panel * PANEL);
            }
        }
    }
#pragma omp barrier
}
