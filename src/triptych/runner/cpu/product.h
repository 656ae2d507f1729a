// The one inner loop: rows of inputs times a panel of PANEL columns. Linear layers and attention
// both come down to it.
#pragma once

#include "int8.h"

// Of a panel. With BFLOAT16 a step of `depth` is a pair, and with INT8 a group, on the left too.
typedef enum { FLOAT32, FLOAT16, BFLOAT16, INT8 } Format;

INLINE Vector load(const void *array, int64_t index, Format format) {
    return format == FLOAT16 ? load_halves(array, index) : ((const Vector *)array)[index];
}

typedef struct {
    const float *left;  // the value at (row, k) is left[row * row_stride + k * k_stride]
    int64_t row_stride, k_stride;
    const void *panel;  // [depth][PANEL]
    int64_t depth;
    const void *upcoming;  // what to bring into the cache meanwhile; any mapped address will do
    int64_t upcoming_stride;
} Product;

// `rows` and `format` are constants wherever this is inlined, so the sums stay in registers.
INLINE void add_rows(Row *sums, int rows, Product p, Format format) {
    if (format == INT8)
        return add_int8_rows(sums, rows, (const InputGroup *)p.left, p.panel, p.depth, p.upcoming,
                             p.upcoming_stride);
    Vector low[MOST_ROWS], high[MOST_ROWS];
    for (int row = 0; row < rows; row++) {
        low[row] = load(sums[row], 0, FLOAT32);
        high[row] = load(sums[row], 1, FLOAT32);
    }
    // A full pass has no instruction to spare in its loop, so it asks for all of its share first.
    for (int64_t at = 0; rows == MOST_ROWS && at < p.depth * p.upcoming_stride; at += 64)
        __builtin_prefetch(p.upcoming + at, 0, 2);
    for (int64_t k = 0; k < p.depth; k++) {
        if (rows < MOST_ROWS) __builtin_prefetch(p.upcoming + k * p.upcoming_stride);
        Vector first = load(p.panel, 2 * k, format), second = load(p.panel, 2 * k + 1, format);
        for (int row = 0; row < rows; row++) {
            Vector value = p.left[row * p.row_stride + k * p.k_stride] - (Vector){0};
            if (format == BFLOAT16) {
                low[row] = multiply_add_pairs(value, first, low[row]);
                high[row] = multiply_add_pairs(value, second, high[row]);
            } else {
                low[row] = multiply_add(value, first, low[row]);
                high[row] = multiply_add(value, second, high[row]);
            }
        }
    }
    for (int row = 0; row < rows; row++) {
        ((Vector *)sums[row])[0] = low[row];
        ((Vector *)sums[row])[1] = high[row];
    }
}

// sums += left × panel. Each sum is taken in the order of k, whatever the number of rows.
INLINE void add_product(Row *sums, int64_t rows, Product p, Format format) {
    // Few rows are bound by memory, and do better in passes that fetch as they go.
    int64_t passes = ceiling(rows, rows > 20 ? MOST_ROWS : MOST_ROWS - 1);
    p.upcoming_stride = ceiling(p.upcoming_stride, passes);  // each pass fetches a share
    for (; passes; passes--) {
        int64_t count = rows / passes;  // even shares: a pass of few rows waits on its own sums
        switch (count) {
#define CASE(n) case n: if (n <= MOST_ROWS) add_rows(sums, n, p, format); break;
            CASE(1) CASE(2) CASE(3) CASE(4) CASE(5)
            CASE(6) CASE(7) CASE(8) CASE(9) CASE(10)
        }
        sums += count;
        rows -= count;
        p.left += count * p.row_stride;
        p.upcoming += p.depth * p.upcoming_stride;
    }
}
