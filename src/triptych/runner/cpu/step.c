// One forward step of a decoder (RMSNorm, RoPE, gated SiLU MLP) over the paged KV pool.
//
// Every thread runs `forward`'s body, and each `omp for` shares out one stage of it. A sequence's
// result does not depend on the rest of the batch.

#include "prompt_attention.h"
#include "token_attention.h"

// Writes `narrow` from the chosen tokens, or from all if `indices` is null.
static void normalise(const Model *m, const Step *s, const float *weight, const int64_t *indices,
                      int64_t count) {
    int64_t size = m->head.inputs;
#pragma omp for
    for (int64_t row = 0; row < count; row++) {
        const float *token = s->hidden + (indices ? indices[row] : row) * size;
        rms_norm(s->narrow + row * size, token, weight, size, m->epsilon);
    }
}

static void rotate_and_store(const Model *m, const Step *s, int64_t index) {
    const Layer *layer = &m->layers[index];
    int64_t size = HEAD_SIZE, half = size / 2;
#pragma omp for
    for (int64_t token = 0; token < s->tokens; token++) {
        float *qkv = s->wide + token * layer->qkv.outputs;
        const float *cos = s->cos + token * size, *sin = s->sin + token * size;
        for (int64_t head = 0; head < m->heads + m->kv_heads; head++) {
            float *x = qkv + head * size;
            const float *norm = head < m->heads ? layer->query_norm : layer->key_norm;
            if (norm) rms_norm(x, x, norm, size, m->epsilon);
            for (int64_t i = 0; i < half; i++) {
                float a = x[i], b = x[half + i];
                x[i] = a * cos[i] - b * sin[i];
                x[half + i] = b * cos[i] + a * sin[i];
            }
        }
        int64_t slot = s->slots[token];
        CacheItem *items = m->cache + entry(m, index, slot / m->block_size, slot % m->block_size);
        for (int64_t i = 0, count = 2 * m->kv_heads * size; i < count; i++)
            items[i] = to_cache(qkv[m->heads * size + i]);
    }
}

static void gate(const Step *s, int64_t size) {
#pragma omp for
    for (int64_t token = 0; token < s->tokens; token++) {
        const float *gates = s->wide + token * 2 * size, *ups = gates + size;
        float *out = s->narrow + token * size;
#pragma omp simd
        for (int64_t i = 0; i < size; i++) out[i] = gates[i] * sigmoid(gates[i]) * ups[i];
    }
}

static void add_deepstack(const Step *s, int64_t index, int64_t size) {
#pragma omp for
    for (int64_t row = 0; row < s->image_tokens; row++) {
        const float *features = s->deepstack + (row * s->deepstack_depth + index) * size;
        float *token = s->hidden + s->image_indices[row] * size;
        for (int64_t i = 0; i < size; i++) token[i] += features[i];
    }
}

void forward(const Model *m, const Step *s, int threads) {
#pragma omp parallel num_threads(threads)
    {
        for (int64_t index = 0; index < m->layer_count; index++) {
            const Layer *layer = &m->layers[index];
            int64_t updates = index * LAYER_UPDATES;
            normalise(m, s, layer->attention_norm, NULL, s->tokens);
            linear(&layer->qkv, s->narrow, s->tokens, s->wide, STORE, s->prepared);
            adapt(&s->adapters, &layer->qkv, updates + QKV, 3, s->narrow, s->wide);
            rotate_and_store(m, s, index);
            attend_prompts(m, s, index);
            attend_tokens(m, s, index);
            linear(&layer->output, s->narrow, s->tokens, s->hidden, ADD, s->prepared);
            adapt(&s->adapters, &layer->output, updates + OUTPUT, 1, s->narrow, s->hidden);
            normalise(m, s, layer->mlp_norm, NULL, s->tokens);
            linear(&layer->gate_up, s->narrow, s->tokens, s->wide, STORE, s->prepared);
            adapt(&s->adapters, &layer->gate_up, updates + GATE_UP, 2, s->narrow, s->wide);
            gate(s, layer->down.inputs);
            linear(&layer->down, s->narrow, s->tokens, s->hidden, ADD, s->prepared);
            adapt(&s->adapters, &layer->down, updates + DOWN, 1, s->narrow, s->hidden);
            if (index < s->deepstack_depth) add_deepstack(s, index, m->head.inputs);
        }
        normalise(m, s, m->norm, s->logit_indices, s->logit_count);
        linear(&m->head, s->narrow, s->logit_count, s->logits, STORE, s->prepared);
    }
}
