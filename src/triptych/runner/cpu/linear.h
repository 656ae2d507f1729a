// A linear layer. Every thread of a team calls it, and they share out its panels.
#pragma once

#include "product.h"

typedef struct {
    const void *panels;  // [outputs / PANEL][depth][PANEL], padded with zeros
    const float *bias;   // likewise padded
    int64_t inputs, outputs, format;
} Linear;

// What becomes of the results.
typedef enum { STORE, ADD, STORE_GELU } Ending;

enum { ROWS_IN_CACHE = 128 };

const int64_t panel_width = PANEL, vector_width = LANES;
#if defined(__AVX512BF16__)
const int64_t multiplies_bfloat16 = 1;
#else
const int64_t multiplies_bfloat16 = 0;
#endif

// Returns the rows in the form that the panels are multiplied by, with the steps through both.
static Product prepare(const Linear *layer, const float *in, int64_t rows, void *scratch) {
    int64_t size = layer->inputs;
    if (layer->format == INT8) {
        int64_t groups = ceiling(size, GROUP);
#pragma omp for
        for (int64_t row = 0; row < rows; row++)
            for (int64_t g = 0; g < groups; g++)
                quantise_group((InputGroup *)scratch + row * groups + g, in + row * size + g * GROUP,
                               least(GROUP, size - g * GROUP));
        return (Product){scratch, groups * sizeof(InputGroup) / sizeof(float), .depth = groups,
                         .upcoming_stride = sizeof(WeightGroup)};
    }
    if (layer->format == BFLOAT16) {
        int64_t pairs = ceiling(size, 2);
#pragma omp for
        for (int64_t row = 0; row < rows; row++) {
            uint16_t *narrow = (uint16_t *)scratch + row * 2 * pairs;
            narrow[2 * pairs - 1] = 0;
            for (int64_t i = 0; i < size; i++) narrow[i] = to_bfloat16(in[row * size + i]);
        }
        return (Product){scratch, pairs, 1, .depth = pairs, .upcoming_stride = sizeof(Row)};
    }
    int64_t row_bytes = layer->format == FLOAT16 ? sizeof(Row) / 2 : sizeof(Row);
    return (Product){in, size, 1, .depth = size, .upcoming_stride = row_bytes};
}

// `scratch` has room for the rows, each with 18 floats more.
static void linear(const Linear *layer, const float *in, int64_t rows, float *out, Ending ending,
                   void *scratch) {
    const Product whole = prepare(layer, in, rows, scratch);
    int64_t panels = ceiling(layer->outputs, PANEL), bands = ceiling(rows, ROWS_IN_CACHE);
    int64_t panel_bytes = whole.depth * whole.upcoming_stride;
#pragma omp for collapse(2) schedule(guided)
    for (int64_t band = 0; band < bands; band++) {
        for (int64_t panel = 0; panel < panels; panel++) {
            int64_t first = band * rows / bands, count = (band + 1) * rows / bands - first;
            int64_t column = panel * PANEL, width = least(PANEL, layer->outputs - column);
            Product p = whole;
            p.left += first * p.row_stride;
            p.panel = (const char *)layer->panels + panel * panel_bytes;
            p.upcoming = (const char *)p.panel + panel_bytes;
            _Alignas(Row) Row sums[ROWS_IN_CACHE];
            float *corner = out + first * layer->outputs + column;
            for (int64_t row = 0; row < count; row++) {
                memcpy(sums[row], layer->bias + column, sizeof(Row));
                prefetch((const char *)(corner + row * layer->outputs), sizeof(Row));
            }
            switch (layer->format) {
                case FLOAT32: add_product(sums, count, p, FLOAT32); break;
                case FLOAT16:
                    if (count > 3 * MOST_ROWS) add_widened_product(sums, count, p);
                    else add_product(sums, count, p, FLOAT16);
                    break;
                case BFLOAT16: add_product(sums, count, p, BFLOAT16); break;
                case INT8: add_product(sums, count, p, INT8); break;
            }
            for (int64_t row = 0; row < count; row++) {
                float *sum = sums[row], *target = corner + row * layer->outputs;
                for (int i = 0; ending == STORE_GELU && i < PANEL; i++) sum[i] = gelu(sum[i]);
                for (int64_t i = 0; ending == ADD && i < width; i++) sum[i] += target[i];
                if (width == PANEL) memcpy(target, sum, sizeof(Row));
                else memcpy(target, sum, width * sizeof *sum);
            }
        }
    }
}
