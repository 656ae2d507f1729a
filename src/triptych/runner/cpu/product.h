// The one inner loop: rows of floats times a panel of PANEL columns. Linear layers and attention
// both come down to it.
#pragma once

#include <stdbool.h>
#include <string.h>

#include "arithmetic.h"

// MOST_ROWS rows of sums must fit in the registers beside a row of the panel: a spill halves speed.
#if defined(__AVX512F__)
enum { LANES = 16, MOST_ROWS = 10 };
#elif defined(__AVX__)
enum { LANES = 8, MOST_ROWS = 6 };
#else
enum { LANES = 4, MOST_ROWS = 6 };
#endif
enum { PANEL = 2 * LANES };

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Row[PANEL];

#if defined(__F16C__)
#include <immintrin.h>
#endif

// Reads the vector at `index` of an array of float16 or float32.
INLINE Vector load(const void *array, int64_t index, bool is_half) {
    if (!is_half) return ((const Vector *)array)[index];
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)array + index));
#elif defined(__F16C__)
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)array + index));
#else
    typedef _Float16 Halves __attribute__((vector_size(2 * LANES), aligned(2)));
    return __builtin_convertvector(((const Halves *)array)[index], Vector);
#endif
}

// Spelled out on x86, where GCC would otherwise shuffle the sums and run out of registers.
INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
#if defined(__FMA__)
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return a * b + sum;
#endif
}

typedef struct {
    const float *left;  // the value at (row, k) is left[row * row_stride + k * k_stride]
    int64_t row_stride, k_stride;
    const void *panel;  // [depth][PANEL]
    int64_t depth;
    const void *upcoming;  // what to bring into the cache meanwhile; any mapped address will do
    int64_t upcoming_stride;
} Product;

// `rows` and `is_half` are constants wherever this is inlined, so the sums stay in registers.
INLINE void add_rows(Row *sums, int rows, Product p, bool is_half) {
    Vector low[MOST_ROWS], high[MOST_ROWS];
    for (int row = 0; row < rows; row++) {
        low[row] = load(sums[row], 0, false);
        high[row] = load(sums[row], 1, false);
    }
    // A full pass has no instruction to spare in its loop, so it asks for all of its share first.
    for (int64_t at = 0; rows == MOST_ROWS && at < p.depth * p.upcoming_stride; at += 64)
        __builtin_prefetch(p.upcoming + at, 0, 2);
    for (int64_t k = 0; k < p.depth; k++) {
        if (rows < MOST_ROWS) __builtin_prefetch(p.upcoming + k * p.upcoming_stride);
        Vector first = load(p.panel, 2 * k, is_half), second = load(p.panel, 2 * k + 1, is_half);
        for (int row = 0; row < rows; row++) {
            Vector value = p.left[row * p.row_stride + k * p.k_stride] - (Vector){0};
            low[row] = multiply_add(value, first, low[row]);
            high[row] = multiply_add(value, second, high[row]);
        }
    }
    for (int row = 0; row < rows; row++) {
        ((Vector *)sums[row])[0] = low[row];
        ((Vector *)sums[row])[1] = high[row];
    }
}

// sums += left × panel. Each sum is taken in the order of k, whatever the number of rows.
INLINE void add_product(Row *sums, int64_t rows, Product p, bool is_half) {
    // Few rows are bound by memory, and do better in passes that fetch as they go.
    int64_t passes = ceiling(rows, rows > 20 ? MOST_ROWS : MOST_ROWS - 1);
    p.upcoming_stride = ceiling(p.upcoming_stride, passes);  // each pass fetches a share
    for (; passes; passes--) {
        int64_t count = rows / passes;  // even shares: a pass of few rows waits on its own sums
        switch (count) {
#define CASE(n) case n: if (n <= MOST_ROWS) add_rows(sums, n, p, is_half); break;
            CASE(1) CASE(2) CASE(3) CASE(4) CASE(5)
            CASE(6) CASE(7) CASE(8) CASE(9) CASE(10)
        }
        sums += count;
        rows -= count;
        p.left += count * p.row_stride;
        p.upcoming += p.depth * p.upcoming_stride;
    }
}
