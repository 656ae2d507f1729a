// The one inner loop: rows of inputs times a panel of PANEL columns. Linear layers and attention
// both come down to it.
#pragma once

#include "int8.h"

// Of a panel. With BFLOAT16 a step of `depth` is a pair, and with INT8 a group, on the left too.
typedef enum { FLOAT32, FLOAT16, BFLOAT16, INT8 } Format;

enum { STEPS_PER_FETCH = 8, SLICE_DEPTH = 384 };

INLINE Vector load(const void *array, int64_t index, Format format) {
    return format == FLOAT16 ? load_halves(array, index) : ((const Vector *)array)[index];
}

// How many steps of `depth` so many values make, in FLOAT32 or BFLOAT16.
INLINE int64_t steps(int64_t count, Format format) {
    return format == BFLOAT16 ? ceiling(count, 2) : count;
}

INLINE void to_steps(float *out, const float *in, int64_t count, Format format) {
    if (format == FLOAT32) return (void)memcpy(out, in, count * sizeof *in);
    for (int64_t i = 0; i < count / 2; i++) out[i] = pair(in[2 * i], in[2 * i + 1]);
    if (count % 2) out[count / 2] = pair(in[count - 1], 0);
}

typedef struct {
    const float *left;  // the value at (row, k) is left[row * row_stride + k * k_stride]
    int64_t row_stride, k_stride;
    const void *panel;  // [depth][PANEL]
    int64_t depth;
    const char *upcoming;  // what to bring into the cache meanwhile
    int64_t upcoming_stride;
} Product;

// `rows` and `format` are constants wherever this is inlined, so the sums stay in registers.
INLINE void add_rows(Row *sums, int rows, Product p, Format format) {
    if (format == INT8)
        return add_int8_rows(sums, rows, (const InputGroup *)p.left, p.panel, p.depth, p.upcoming,
                             p.upcoming_stride);
    Vector tile[MOST_ROWS][VECTORS], weights[VECTORS];
    EACH_ROW EACH_VECTOR tile[row][v] = ((Vector *)sums[row])[v];
    for (int64_t first = 0; first < p.depth; first += STEPS_PER_FETCH) {
        prefetch(p.upcoming + first * p.upcoming_stride, STEPS_PER_FETCH * p.upcoming_stride);
        for (int64_t k = first; k < least(first + STEPS_PER_FETCH, p.depth); k++) {
            EACH_VECTOR weights[v] = load(p.panel, VECTORS * k + v, format);
            EACH_ROW {
                Vector value = p.left[row * p.row_stride + k * p.k_stride] - (Vector){0};
                EACH_VECTOR tile[row][v] = format == BFLOAT16
                                               ? multiply_add_pairs(value, weights[v], tile[row][v])
                                               : multiply_add(value, weights[v], tile[row][v]);
            }
        }
    }
    EACH_ROW EACH_VECTOR((Vector *)sums[row])[v] = tile[row][v];
}

// sums += left × panel. Each sum is taken in the order of k, whatever the number of rows.
INLINE void add_product(Row *sums, int64_t rows, Product p, Format format) {
    int64_t passes = ceiling(rows, MOST_ROWS);
    p.upcoming_stride = ceiling(p.upcoming_stride, passes);  // each pass fetches a share
    for (; passes; passes--) {
        int64_t count = rows / passes;  // even shares: a pass of few rows waits on its own sums
        switch (count) {
#define CASE(n) case n: if (n <= MOST_ROWS) add_rows(sums, n, p, format); break;
            CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8)
        }
        sums += count;
        rows -= count;
        p.left += count * p.row_stride;
        p.upcoming += p.depth * p.upcoming_stride;
    }
}

// For many rows, a slice of a panel of float16 is better widened once than in every pass.
INLINE void add_widened_product(Row *sums, int64_t rows, Product p) {
    _Alignas(Row) Row slice[SLICE_DEPTH];
    for (int64_t first = 0; first < p.depth; first += SLICE_DEPTH) {
        Product part = p;
        part.left += first, part.upcoming += first * p.upcoming_stride;
        part.panel = slice, part.depth = least(SLICE_DEPTH, p.depth - first);
        for (int64_t i = 0; i < part.depth * VECTORS; i++)
            ((Vector *)slice)[i] = load_halves(p.panel, first * VECTORS + i);
        add_product(sums, rows, part, FLOAT32);
    }
}
