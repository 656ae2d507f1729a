// Attention for prompts, which reads the paged pool some keys at a time.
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
    return t->queries + number / t->group * width + number % t->group * HEAD_SIZE;
}

static float *output_of(const Task *t, int64_t number) {
    int64_t head = number / t->group * t->model->heads + number % t->group;
    return t->outputs + head * HEAD_SIZE;
}

static int64_t first_seen(const Task *t, int64_t position) {
    return position < t->window ? 0 : position + 1 - t->window;
}

static void attend_panel(const Task *t, int64_t first_query) {
    int64_t size = HEAD_SIZE, lanes = least(PANEL, t->count - first_query), count;
    int32_t position[PANEL];
    _Alignas(Row) Row queries[size], sums[size];
    QueryPanel panel = {.queries = queries, .sums = sums, .size = size};
    for (int64_t lane = 0; lane < PANEL; lane++) {
        int64_t number = first_query + least(lane, lanes - 1);  // spare lanes repeat the last
        set_query(&panel, lane, query_of(t, number), t->model->scale, FLOAT32);
        position[lane] = t->first_position + number / t->group;
    }
    int64_t end = position[PANEL - 1] + 1;
    for (int64_t first = first_seen(t, position[0]); first < end; first += count) {
        _Alignas(Row) float keys[KEYS_AT_ONCE * size], values[KEYS_AT_ONCE * size];
        count = least(KEYS_AT_ONCE, end - first);
        int64_t places[KEYS_AT_ONCE];
        find_places(t->model, t->layer, t->block_table, first, count, places);
        for (int64_t k = 0; k < count; k++) {
            const CacheItem *key = t->model->cache + places[k] + t->kv_head * size;
            EACH_PIECE {
                ((Piece *)keys)[k * PIECES + i] = read_piece(key + i * PIECE);
                ((Piece *)values)[k * PIECES + i] =
                    read_piece(key + t->model->kv_heads * size + i * PIECE);
            }
        }
        score_keys(&panel, keys, count, FLOAT32);
        for (int32_t k = 0; k < count; k++) EACH_LANE {
                uint32_t back = position[lane] - ((int32_t)first + k);  // huge for a later key
                panel.scores[k][lane] = back < (uint32_t)t->window ? panel.scores[k][lane] : UNSEEN;
            }
        add_values(&panel, values, count, FLOAT32);
    }
    for (int64_t lane = 0; lane < lanes; lane++)
        get_output(&panel, lane, output_of(t, first_query + lane));
}

// As `attend_tokens`, for the other sequences. It ends with no barrier.
static void attend_prompts(const Model *m, const Step *s, int64_t index) {
    const Layer *layer = &m->layers[index];
    int64_t group = m->heads / m->kv_heads;
    for (int64_t sequence = 0; sequence < s->sequences; sequence++) {
        int64_t start = s->query_starts[sequence], tokens = s->query_starts[sequence + 1] - start;
        if (answer_tokens(s, sequence)) continue;
        int64_t panels = ceiling(tokens * group, PANEL);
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
                attend_panel(&task, panel * PANEL);
            }
        }
    }
}
