// A linear layer. Every thread of a team calls it, and they share out its panels.
#pragma once

#include "product.h"

typedef struct {
    const void *panels;  // [outputs / PANEL][inputs][PANEL], padded with zeros
    const float *bias;   // likewise padded
    int64_t inputs, outputs, is_half;
} Linear;

enum { ROWS_IN_CACHE = 96 };

const int64_t panel_width = PANEL;

// out = in × layer, or out += that.
static void linear(const Linear *layer, const float *in, int64_t rows, float *out, bool adds) {
    int64_t panels = ceiling(layer->outputs, PANEL), row_bytes = PANEL * (layer->is_half ? 2 : 4);
    int64_t bands = ceiling(rows, ROWS_IN_CACHE), panel_bytes = layer->inputs * row_bytes;
#pragma omp for collapse(2) schedule(guided)
    for (int64_t band = 0; band < bands; band++) {
        for (int64_t panel = 0; panel < panels; panel++) {
            int64_t first = band * rows / bands, count = (band + 1) * rows / bands - first;
            int64_t column = panel * PANEL, width = least(PANEL, layer->outputs - column);
            const char *weights = (const char *)layer->panels + panel * panel_bytes;
            Product p = {in + first * layer->inputs, layer->inputs, 1, weights, layer->inputs,
                         .upcoming = weights + panel_bytes, .upcoming_stride = row_bytes};
            Row sums[ROWS_IN_CACHE];
            float *corner = out + first * layer->outputs + column;
            for (int64_t row = 0; row < count; row++) {
                memcpy(sums[row], layer->bias + column, sizeof(Row));
                __builtin_prefetch(corner + row * layer->outputs, 1, 2);
            }
            if (layer->is_half) add_product(sums, count, p, true);
            else add_product(sums, count, p, false);
            for (int64_t row = 0; row < count; row++) {
                float *target = corner + row * layer->outputs;
                for (int64_t i = 0; i < width; i++)
                    target[i] = sums[row][i] + (adds ? target[i] : 0);
            }
        }
    }
}
