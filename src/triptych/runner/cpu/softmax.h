// Attention for a panel of queries, some keys at a time, with a running softmax.
// Each query has a lane, so that softmax never crosses lanes.
//
// `format` is a constant wherever these are inlined. With BFLOAT16 both products take pairs: the
// first along the head, and the second along the keys. The softmax itself is always in float32.
#pragma once

#include "product.h"

enum { KEYS_AT_ONCE = 8 * MOST_ROWS };

#define EACH_LANE _Pragma("omp simd") for (int lane = 0; lane < PANEL; lane++)

typedef struct {
    _Alignas(Row) Row scores[KEYS_AT_ONCE], largest, total;
    Row *queries, *sums;  // [head size]
    int64_t size;
} QueryPanel;

INLINE void set_query(QueryPanel *p, int lane, const float *query, float scale, Format format) {
    float scaled[p->size], query_steps[p->size];
    for (int64_t i = 0; i < p->size; i++) scaled[i] = query[i] * scale, p->sums[i][lane] = 0;
    to_steps(query_steps, scaled, p->size, format);
    for (int64_t i = 0; i < steps(p->size, format); i++) p->queries[i][lane] = query_steps[i];
    p->largest[lane] = UNSEEN, p->total[lane] = 0;
}

// `keys` is [count][steps of the head size]. Mask the scores between these two calls.
INLINE void score_keys(QueryPanel *p, const float *keys, int64_t count, Format format) {
    int64_t depth = steps(p->size, format);
    memset(p->scores, 0, sizeof p->scores);
    add_product(p->scores, count, (Product){keys, depth, 1, p->queries, depth}, format);
}

// `values` is [steps of count][head size].
INLINE void add_values(QueryPanel *p, const float *values, int64_t count, Format format) {
    _Alignas(Row) Row largest, total, fade;
    EACH_LANE largest[lane] = p->largest[lane], total[lane] = 0;
    for (int64_t k = 0; k < count; k++)
        EACH_LANE largest[lane] =
            p->scores[k][lane] > largest[lane] ? p->scores[k][lane] : largest[lane];
    for (int64_t k = 0; k < count; k++)
        EACH_LANE total[lane] += p->scores[k][lane] =
            exp_negative(p->scores[k][lane] - largest[lane]);
    EACH_LANE {
        fade[lane] = exp_negative(p->largest[lane] - largest[lane]);
        p->total[lane] = p->total[lane] * fade[lane] + total[lane];
        p->largest[lane] = largest[lane];
    }
    for (int64_t i = 0; i < p->size; i++) EACH_LANE p->sums[i][lane] *= fade[lane];
    // After an odd count comes a row of zeros, which `score_keys` left.
    for (int64_t k = 0; format == BFLOAT16 && k < count; k += 2)
        EACH_LANE p->scores[k / 2][lane] = pair(p->scores[k][lane], p->scores[k + 1][lane]);
    Product weighted = {values, 1, p->size, p->scores, steps(count, format)};
    add_product(p->sums, p->size, weighted, format);
}

INLINE void get_output(const QueryPanel *p, int lane, float *output) {
    float share = 1 / p->total[lane];
    for (int64_t i = 0; i < p->size; i++) output[i] = p->sums[i][lane] * share;
}
