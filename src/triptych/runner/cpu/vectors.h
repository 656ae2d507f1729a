// The processor's vectors, and the few instructions that the products are made of.
// Each has a portable form, which gives the same result more slowly.
#pragma once

#include <stdbool.h>
#include <string.h>

#include "arithmetic.h"

#if defined(__SSE2__)
#include <immintrin.h>
#endif

// MOST_ROWS rows of sums must fit in the registers beside a row of the panel: a spill halves speed.
// With AVX-512 it is loads that are scarce, and a squarer tile needs fewer.
#if defined(__AVX512F__)
enum { LANES = 16, VECTORS = 3, MOST_ROWS = 8 };
#elif defined(__AVX__)
enum { LANES = 8, VECTORS = 2, MOST_ROWS = 6 };
#else
enum { LANES = 4, VECTORS = 2, MOST_ROWS = 6 };
#endif
enum { PANEL = VECTORS * LANES };

#define EACH_VECTOR _Pragma("GCC unroll 3") for (int v = 0; v < VECTORS; v++)
#define EACH_ROW _Pragma("GCC unroll 8") for (int row = 0; row < rows; row++)

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Row[PANEL];

INLINE void prefetch(const char *start, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(start + at);
}

INLINE Vector load_halves(const void *array, int64_t index) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)array + index));
#elif defined(__F16C__)
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)array + index));
#else
    typedef _Float16 Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    return __builtin_convertvector(((const Halves *)array)[index], Vector);
#endif
}

INLINE Vector load_bfloat16(const void *array) {
#if defined(__AVX512F__)
    return (Vector)((Bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256(array)) << 16);
#elif defined(__AVX2__)
    return (Vector)((Bits)_mm256_cvtepu16_epi32(_mm_loadu_si128(array)) << 16);
#else
    typedef uint16_t Narrow __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    return (Vector)(__builtin_convertvector(*(const Narrow *)array, Bits) << 16);
#endif
}

INLINE float sum_of_lanes(Vector values) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int lane = 0; lane < LANES; lane++) sum += values[lane];
    return sum;
}

// The two bfloat16 values in each lane.
INLINE Vector first_of_pairs(Vector pairs) { return (Vector)((Bits)pairs << 16); }
INLINE Vector second_of_pairs(Vector pairs) { return (Vector)((Bits)pairs & 0xffff0000); }

// These are spelled out on x86, where GCC would otherwise shuffle the sums and run out of
// registers.
INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
#if defined(__FMA__)
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return a * b + sum;
#endif
}

// Adds the products of two bfloat16 values to each lane.
INLINE Vector multiply_add_pairs(Vector a, Vector b, Vector sum) {
#if defined(__AVX512BF16__)
    __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    sum = multiply_add(second_of_pairs(a), second_of_pairs(b), sum);
    return multiply_add(first_of_pairs(a), first_of_pairs(b), sum);
#endif
}

// Adds the products of four unsigned bytes and four signed ones to each lane.
INLINE Words multiply_add_bytes(Words positive, Words with_signs, Words sum) {
#if defined(__AVX512VNNI__)
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(positive), "v"(with_signs));
    return sum;
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
    __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(positive), "x"(with_signs));
    return sum;
#elif defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__))
#if defined(__AVX512BW__)
#define PRODUCTS(a, b) (Words) _mm512_madd_epi16((__m512i)(a), (__m512i)(b))
#else
#define PRODUCTS(a, b) (Words) _mm256_madd_epi16((__m256i)(a), (__m256i)(b))
#endif
    // In 16 bits, because the older instruction for bytes would saturate.
    sum += PRODUCTS(positive & 0xff00ff, (Shorts)((Bits)with_signs << 8) >> 8);
    return sum + PRODUCTS((Bits)positive >> 8 & 0xff00ff, (Shorts)with_signs >> 8);
#else
    for (int bit = 0; bit < 32; bit += 8)
        sum += (positive >> bit & 0xff) * ((Words)((Bits)with_signs << (24 - bit)) >> 24);
    return sum;
#endif
}
