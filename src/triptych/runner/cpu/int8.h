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
    Words values[WORDS_IN_A_GROUP][VECTORS];  // four of a column in each lane
    Vector scales[(VECTORS + 1) / 2];         // in pairs of bfloat16, which are for two vectors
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
        Words whole[MOST_ROWS][VECTORS], weights[VECTORS];
        EACH_ROW EACH_VECTOR whole[row][v] = left[row * groups + g].start - (Words){0};
        int64_t share = upcoming_stride / WORDS_IN_A_GROUP;
        if (share < 64) prefetch(upcoming + g * upcoming_stride, upcoming_stride);
#pragma GCC unroll 1  // unrolled, GCC spills the sums
        for (int word = 0; word < WORDS_IN_A_GROUP; word++) {
            if (share >= 64) prefetch(upcoming + g * upcoming_stride + word * share, share);
            EACH_VECTOR weights[v] = panel[g].values[word][v];
            EACH_ROW {
                int32_t four;
                memcpy(&four, left[row * groups + g].values + 4 * word, 4);
                Words inputs = four - (Words){0};
                EACH_VECTOR whole[row][v] = multiply_add_bytes(weights[v], inputs, whole[row][v]);
            }
        }
        __asm__ volatile("" ::: "memory");  // or GCC would try to keep `sums` in registers too
        Vector scales[VECTORS];
        EACH_VECTOR scales[v] = (v % 2 ? second_of_pairs : first_of_pairs)(panel[g].scales[v / 2]);
        EACH_ROW {
            Vector *sum = (Vector *)sums[row], scale = left[row * groups + g].scale - (Vector){0};
            EACH_VECTOR sum[v] +=
                __builtin_convertvector(whole[row][v], Vector) * scale * scales[v];
        }
    }
}
