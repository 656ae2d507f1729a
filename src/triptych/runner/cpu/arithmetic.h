// Scalar functions, written so that the compiler can turn loops over them into vector code.
#pragma once

#include <math.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))

static const float UNSEEN = -1e30f;  // a masked score; two infinities would subtract to NaN

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t ceiling(int64_t a, int64_t b) { return (a + b - 1) / b; }

// e^x for x <= 0, as 2^n e^r. It is exactly 0 far below zero, and keeps NaN.
INLINE float exp_negative(float x) {
    float clamped = x > -87.0f ? x : -87.0f;
    float n = rintf(clamped * 1.44269504f);
    float r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, the first exact
    float series = 1.0f / 5040, factorial = 5040;
#pragma GCC unroll 7
    for (int term = 7; term; term--) series = series * r + 1 / (factorial /= term);
    union { int32_t bits; float value; } power = {((int32_t)n + 127) << 23};
    return x < -87.0f ? 0 : series * power.value;
}

INLINE float sigmoid(float x) {
    float e = exp_negative(-fabsf(x));
    return (x < 0 ? e : 1) / (1 + e);
}

INLINE float dot(const float *a, const float *b, int64_t size) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < size; i++) sum += a[i] * b[i];
    return sum;
}

INLINE void rms_norm(float *out, const float *in, const float *weight, int64_t size,
                     float epsilon) {
    float scale = 1 / sqrtf(dot(in, in, size) / size + epsilon);
    for (int64_t i = 0; i < size; i++) out[i] = weight[i] * (in[i] * scale);
}

// GELU's tanh form, since (1 + tanh u) / 2 = sigmoid(2u).
INLINE float gelu(float x) { return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); }

typedef union { uint32_t bits; float value; } FloatBits;

// To the nearest, and to the even one of two.
INLINE uint16_t to_bfloat16(float x) {
    uint32_t bits = (FloatBits){.value = x}.bits;
    return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
}

// Two values in bfloat16, in the place of one float.
INLINE float pair(float first, float second) {
    return (FloatBits){.bits = to_bfloat16(first) | (uint32_t)to_bfloat16(second) << 16}.value;
}
