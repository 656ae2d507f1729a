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

// One image's attention, in which every token sees all. Queries and outputs are
// [tokens][heads][size]. Keys and values are [heads][tokens][size], so that a head's fit the cache.
void apply_attention(const float *queries, const float *keys, const float *values, float *outputs,
                     int64_t tokens, int64_t heads, int64_t size, float scale, int threads) {
#pragma omp parallel for collapse(2) schedule(guided) num_threads(threads)
    for (int64_t head = 0; head < heads; head++) {
        for (int64_t first = 0; first < tokens; first += PANEL) {
            int64_t lanes = least(PANEL, tokens - first), place = (first * heads + head) * size;
            _Alignas(Row) Row transposed[size], sums[size];
            QueryPanel panel = {.queries = transposed, .sums = sums, .size = size};
            for (int lane = 0; lane < PANEL; lane++)
                set_query(&panel, lane, queries + place + least(lane, lanes - 1) * heads * size,
                          scale);
            for (int64_t k = 0; k < tokens; k += KEYS_AT_ONCE) {
                int64_t count = least(KEYS_AT_ONCE, tokens - k), at = (head * tokens + k) * size;
                score_keys(&panel, keys + at, count);
                add_values(&panel, values + at, count);
            }
            for (int lane = 0; lane < lanes; lane++)
                get_output(&panel, lane, outputs + place + lane * heads * size);
        }
    }
}
