// The layers that take most of a vision tower's time, one call each.

#include "linear.h"
#include "softmax.h"

void apply_linear(const Linear *layer, const float *in, int64_t rows, float *out, Ending ending,
                  void *scratch, int threads) {
#pragma omp parallel num_threads(threads)
    linear(layer, in, rows, out, ending, scratch);
}

void apply_gelu(const float *in, int64_t count, float *out, int threads) {
#pragma omp parallel for simd num_threads(threads)
    for (int64_t i = 0; i < count; i++) out[i] = gelu(in[i]);
}

// Attention in which each token sees all of its own segment: an image, or a window of one.
// structures.py mirrors this.
typedef struct {
    const float *query, *key, *value;  // [tokens][heads][size]
    float *output;                     // likewise
    float *scratch;                    // for each segment, [heads][keys, values][tokens][size]
    const int64_t *boundaries;
    int64_t segments, heads, size, format;
    float scale;
} Attention;

// One head of one segment.
typedef struct {
    int64_t tokens, start, stride;  // a token's place in the inputs is start + token * stride
    float *keys, *values;           // gathered, so that they fit the cache
} Head;

INLINE Head head_of(const Attention *a, int64_t segment, int64_t head) {
    int64_t before = a->boundaries[segment], tokens = a->boundaries[segment + 1] - before;
    int64_t stride = a->heads * a->size;
    float *keys = a->scratch + 2 * (before * stride + head * tokens * a->size);
    return (Head){tokens, before * stride + head * a->size, stride, keys, keys + tokens * a->size};
}

INLINE void gather(const Attention *a, Head h, Format format) {
    int64_t size = a->size;
    for (int64_t token = 0; token < h.tokens; token++) {
        const float *key = a->key + h.start + token * h.stride;
        const float *value = a->value + h.start + token * h.stride;
        to_steps(h.keys + token * steps(size, format), key, size, format);
        float *gathered = h.values + steps(token, format) * size;
        if (format == FLOAT32) memcpy(gathered, value, size * sizeof *value);
        else if (token % 2 == 0)
            for (int64_t i = 0; i < size; i++)
                gathered[i] = pair(value[i], token + 1 < h.tokens ? value[h.stride + i] : 0);
    }
}

INLINE void attend_panel(const Attention *a, Head h, int64_t first, Format format) {
    int64_t size = a->size, lanes = least(PANEL, h.tokens - first);
    int64_t place = h.start + first * h.stride;
    _Alignas(Row) Row queries[size], sums[size];
    QueryPanel panel = {.queries = queries, .sums = sums, .size = size};
    for (int lane = 0; lane < PANEL; lane++) {
        const float *query = a->query + place + least(lane, lanes - 1) * h.stride;
        set_query(&panel, lane, query, a->scale, format);
    }
    for (int64_t k = 0; k < h.tokens; k += KEYS_AT_ONCE) {
        int64_t count = least(KEYS_AT_ONCE, h.tokens - k);
        score_keys(&panel, h.keys + k * steps(size, format), count, format);
        add_values(&panel, h.values + steps(k, format) * size, count, format);
    }
    for (int lane = 0; lane < lanes; lane++)
        get_output(&panel, lane, a->output + place + lane * h.stride);
}

#define IN_ITS_FORMAT(function, ...) \
    (a->format == BFLOAT16 ? function(__VA_ARGS__, BFLOAT16) : function(__VA_ARGS__, FLOAT32))

void apply_attention(const Attention *a, int threads) {
#pragma omp parallel num_threads(threads)
    {
#pragma omp for collapse(2) schedule(guided)
        for (int64_t segment = 0; segment < a->segments; segment++)
            for (int64_t head = 0; head < a->heads; head++)
                IN_ITS_FORMAT(gather, a, head_of(a, segment, head));
        for (int64_t segment = 0; segment < a->segments; segment++) {
            int64_t tokens = head_of(a, segment, 0).tokens;
#pragma omp for collapse(2) schedule(guided) nowait
            for (int64_t head = 0; head < a->heads; head++)
                for (int64_t first = 0; first < tokens; first += PANEL)
                    IN_ITS_FORMAT(attend_panel, a, head_of(a, segment, head), first);
        }
    }
}
