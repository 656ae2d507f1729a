// The layers that take most of a vision tower's time, one call each.

#include "linear.h"

void apply_linear(const Linear *layer, const float *in, int64_t rows, float *out, int threads) {
#pragma omp parallel num_threads(threads)
    linear(layer, in, rows, out, false);
}

// GELU's tanh form, since (1 + tanh u) / 2 = sigmoid(2u).
void apply_gelu(const float *in, int64_t count, float *out, int threads) {
#pragma omp parallel for simd num_threads(threads)
    for (int64_t i = 0; i < count; i++) {
        float x = in[i];
        out[i] = x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    }
}
