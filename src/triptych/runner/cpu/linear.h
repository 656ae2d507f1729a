// A linear layer. Every thread of a team calls it, and they share out its panels.
#pragma once

#include "product.h"

typedef struct {
    const void *panels;  // [outputs / PANEL][depth][PANEL], padded with zeros
    const float *bias;   // likewise padded
    int64_t inputs, outputs, format, panel_bytes;
} Linear;

// What becomes of the results.
typedef enum { STORE, ADD, STORE_GELU } Ending;

enum { ROWS_IN_CACHE = 128, FETCH_AHEAD_BYTES = 4096 };

const int64_t panel_width = PANEL, vector_width = LANES;
#if defined(__AVX512BF16__)
const int64_t multiplies_bfloat16 = 1;
#else
const int64_t multiplies_bfloat16 = 0;
#endif
#if defined(__AMX_BF16__)
const int64_t has_amx = 1;
#else
const int64_t has_amx = 0;
#endif

// Returns the rows in the form that the panels are multiplied by, with the steps through both.
static Product prepare(const Linear *layer, const float *in, int64_t rows, void *scratch) {
    int64_t size = layer->inputs;
    if (layer->format == INT8) {
        int64_t groups = ceiling(size, GROUP);
#pragma omp for
        for (int64_t row = 0; row < rows; row++)
            for (int64_t g = 0; g < groups; g++)
                quantise_group((InputGroup *)scratch + row * groups + g,
                               in + row * size + g * GROUP, least(GROUP, size - g * GROUP));
        return (Product){scratch, groups * sizeof(InputGroup) / sizeof(float), .depth = groups,
                         .upcoming_stride = sizeof(WeightGroup)};
    }
    if (layer->format == BFLOAT16) {
        int64_t pairs = steps(size, BFLOAT16);
#pragma omp for
        for (int64_t row = 0; row < rows; row++)
            to_steps((float *)scratch + row * pairs, in + row * size, size, BFLOAT16);
        return (Product){scratch, pairs, 1, .depth = pairs, .upcoming_stride = sizeof(Row)};
    }
    int64_t row_bytes = layer->format == FLOAT16 ? sizeof(Row) / 2 : sizeof(Row);
    return (Product){in, size, 1, .depth = size, .upcoming_stride = row_bytes};
}

static void multiply_panel(const Linear *layer, Product p, int64_t panel, int64_t rows, float *out,
                           Ending ending) {
    int64_t column = panel * PANEL, width = least(PANEL, layer->outputs - column);
    _Alignas(Row) Row sums[ROWS_IN_CACHE];
    for (int64_t row = 0; row < rows; row++) {
        memcpy(sums[row], layer->bias + column, sizeof(Row));
        prefetch((const char *)(out + row * layer->outputs + column), sizeof(Row));
    }
    // One pass is bound by memory, and fetches just ahead of itself. Several fetch the next panel.
    p.panel = (const char *)layer->panels + panel * layer->panel_bytes;
    p.upcoming =
        (const char *)p.panel + (rows > MOST_ROWS ? layer->panel_bytes : FETCH_AHEAD_BYTES);
    if (layer->format == INT8) add_product(sums, rows, p, INT8);
    else if (layer->format == BFLOAT16) add_product(sums, rows, p, BFLOAT16);
    else if (layer->format == FLOAT32) add_product(sums, rows, p, FLOAT32);
    else if (rows > 3 * MOST_ROWS) add_widened_product(sums, rows, p);
    else add_product(sums, rows, p, FLOAT16);
    for (int64_t row = 0; row < rows; row++) {
        float *sum = sums[row], *target = out + row * layer->outputs + column;
        for (int i = 0; ending == STORE_GELU && i < PANEL; i++) sum[i] = gelu(sum[i]);
        for (int64_t i = 0; ending == ADD && i < width; i++) sum[i] += target[i];
        if (width == PANEL) memcpy(target, sum, sizeof(Row));
        else memcpy(target, sum, width * sizeof *sum);
    }
}

// `scratch` has room for the rows, each with 18 floats more.
static void linear(const Linear *layer, const float *in, int64_t rows, float *out, Ending ending,
                   void *scratch) {
    Product p = prepare(layer, in, rows, scratch);
    int64_t panels = ceiling(layer->outputs, PANEL), bands = ceiling(rows, ROWS_IN_CACHE);
#pragma omp for collapse(2) schedule(guided)
    for (int64_t band = 0; band < bands; band++) {
        for (int64_t panel = 0; panel < panels; panel++) {
            int64_t first = band * rows / bands, count = (band + 1) * rows / bands - first;
            Product part = p;
            part.left += first * p.row_stride;
            multiply_panel(layer, part, panel, count, out + first * layer->outputs, ending);
        }
    }
}
