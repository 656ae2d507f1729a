// Products in 8 bits. Inputs and weights are quantised in groups, each with a scale of its own.
//
// A group first goes through a Hadamard transform, which leaves its product as it was. One large
// value is then spread over the whole group, and no longer rounds all the others away.
#pragma once

#include "vectors.h"

enum { GROUP = 64, WORDS_IN_A_GROUP = GROUP / 4 };

typedef struct {
    int8_t values[GROUP];
    int32_t start;  // of a sum: it takes back what the weights' offset of 128 will add
    float scale;
} InputGroup;

// One group of each of a panel's columns.
typedef struct {
    Words values[WORDS_IN_A_GROUP][2];  // four of a column in each lane
    Vector scales;                      // in pairs of bfloat16, for the two halves of the panel
} WeightGroup;

INLINE void quantise_group(InputGroup *out, const float *in, int64_t count) {
    float x[GROUP], next[GROUP], largest = 0;
    if (count == GROUP) memcpy(x, in, sizeof x);
    else memcpy(memset(x, 0, sizeof x), in, count * sizeof *in);
#pragma GCC unroll 6
    for (int size = 1; size < GROUP; size *= 2) {
        for (int i = 0; i < GROUP / 2; i++)
            next[i] = x[2 * i] + x[2 * i + 1], next[GROUP / 2 + i] = x[2 * i] - x[2 * i + 1];
        memcpy(x, next, sizeof x);
    }
#pragma omp simd reduction(max : largest)
    for (int i = 0; i < GROUP; i++) largest = fabsf(x[i]) > largest ? fabsf(x[i]) : largest;
    float factor = largest > 1e-30f ? 127 / largest : 0;
    int32_t sum = 0;
    for (int i = 0; i < GROUP; i++) {
        int32_t value = rintf(x[i] * factor);
        out->values[i] = value, sum += value;
    }
    out->start = -128 * sum;
    out->scale = largest / 127 + 0 * x[0];  // which is NaN if any input was not finite
}

// `rows` is a constant wherever this is inlined, so the whole numbers stay in registers.
INLINE void add_int8_rows(Row *sums, int rows, const InputGroup *left, const WeightGroup *panel,
                          int64_t groups, const char *upcoming, int64_t upcoming_stride) {
    for (int64_t g = 0; g < groups; g++) {
        Words low[MOST_ROWS], high[MOST_ROWS];
        for (int row = 0; row < rows; row++)
            low[row] = high[row] = left[row * groups + g].start - (Words){0};
        for (int64_t at = 0; at < upcoming_stride; at += 64)
            __builtin_prefetch(upcoming + g * upcoming_stride + at, 0, 2);
#pragma GCC unroll 2
        for (int word = 0; word < WORDS_IN_A_GROUP; word++) {
            Words first = panel[g].values[word][0], second = panel[g].values[word][1];
            for (int row = 0; row < rows; row++) {
                int32_t four;
                memcpy(&four, left[row * groups + g].values + 4 * word, 4);
                low[row] = multiply_add_bytes(first, four - (Words){0}, low[row]);
                high[row] = multiply_add_bytes(second, four - (Words){0}, high[row]);
            }
        }
        Vector first = first_of_pairs(panel[g].scales), second = second_of_pairs(panel[g].scales);
        for (int row = 0; row < rows; row++) {
            Vector *sum = (Vector *)sums[row], scale = left[row * groups + g].scale - (Vector){0};
            sum[0] = multiply_add(__builtin_convertvector(low[row], Vector), first * scale, sum[0]);
            sum[1] = multiply_add(__builtin_convertvector(high[row], Vector), second * scale, sum[1]);
        }
    }
}
