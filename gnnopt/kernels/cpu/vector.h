/* Vector arithmetic for generated kernels, which define REAL_BITS and VECTOR_BYTES first.
 *
 * Masks and edge ids travel in the same vector type as numbers, as raw bits. The compiler must not contract
 * products and sums by itself: backward recomputes values and relies on their rounding exactly as in forward. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#if defined(__aarch64__) && !defined(__clang__)
#include <arm_neon.h>
#endif

#ifndef __has_builtin
#define __has_builtin(name) 0
#endif
#define INLINE static inline __attribute__((always_inline, unused))
#define APART static __attribute__((noinline, unused))

#if REAL_BITS == 32
typedef float real;
typedef int32_t integer;
typedef uint32_t word;
#define LIBM(name) __builtin_##name##f
#define X86(name, width) __builtin_ia32_##name##ps##width
#else
typedef double real;
typedef int64_t integer;
typedef uint64_t word;
#define LIBM(name) __builtin_##name
#define X86(name, width) __builtin_ia32_##name##pd##width
#endif

#define LANES (VECTOR_BYTES * 8 / REAL_BITS)
#define INF ((real)__builtin_inf())
#define NAN_ ((real)__builtin_nan(""))
#define GCC_AVX2 (VECTOR_BYTES == 32 && __FMA__ && !__clang__)
#define GCC_AVX512 (VECTOR_BYTES == 64 && __AVX512F__ && !__clang__)

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef integer ivec __attribute__((vector_size(VECTOR_BYTES)));
typedef word uvec __attribute__((vector_size(VECTOR_BYTES)));
typedef real unaligned __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real))));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (ivec){__VA_ARGS__})
#endif

/* A row shorter than a vector is loaded in pieces of n numbers, repeated to fill the lanes. */
#if GCC_AVX512 || GCC_AVX2 || (VECTOR_BYTES == 16 && !__clang__)
/* gcc would widen the piece through the stack, where the load stalls on the narrower store. */
#define LOAD_REPEATED_REALS(p, n, ...) load_repeated(p, n * sizeof(real))
INLINE vec load_repeated(const real *p, int bytes) {
    typedef int64_t words __attribute__((vector_size(VECTOR_BYTES)));
    typedef int64_t bytes8 __attribute__((aligned(4)));
#if GCC_AVX512
    typedef float bytes16 __attribute__((vector_size(16), aligned(4)));
    typedef float floats __attribute__((vector_size(64)));
    typedef double doubles __attribute__((vector_size(64)));
    typedef double bytes32 __attribute__((vector_size(32), aligned(4)));
    if (bytes == 32) return (vec)__builtin_ia32_broadcastf64x4_512(*(const bytes32 *)p, (doubles){0}, -1);
    if (bytes == 16) return (vec)__builtin_ia32_broadcastf32x4_512(*(const bytes16 *)p, (floats){0}, -1);
#elif GCC_AVX2
    if (bytes == 16) return (vec)__builtin_ia32_vbroadcastf128_ps256((const void *)p);
#endif
    return (vec)(*(const bytes8 *)p + (words){0});
}
#elif __has_builtin(__builtin_shufflevector)
#define LOAD_REPEATED_REALS(p, n, ...)                                                                  \
    ({                                                                                                  \
        typedef real piece __attribute__((vector_size(n * sizeof(real)), aligned(sizeof(real))));       \
        const piece part = *(const piece *)(p);                                                         \
        __builtin_shufflevector(part, part, __VA_ARGS__);                                               \
    })
#else
#define LOAD_REPEATED_REALS(p, n, ...)        \
    ({                                        \
        vec part = {0};                       \
        memcpy(&part, p, n * sizeof(real));   \
        SHUFFLE(part, part, __VA_ARGS__);     \
    })
#endif
#define LOAD_REPEATED LOAD_REPEATED_REALS

INLINE vec splat(real x) { return x - (vec){0}; }
INLINE vec splat_id(integer id) { return (vec)(id + (ivec){0}); }
INLINE vec load(const real *p) { return *(const unaligned *)p; }
INLINE void store(real *p, vec x) { *(unaligned *)p = x; }
INLINE void store_first(real *p, vec x, int n) { memcpy(p, &x, n * sizeof(real)); }

/* For aligned, whole cache lines. If they lie at random, it pays not to read them before they are written. */
INLINE void store_lines(int is_scattered, real *p, vec x) {
#if GCC_AVX512
    if (is_scattered) return X86(movnt, 512)(p, x);
#elif GCC_AVX2
    if (is_scattered) return X86(movnt, 256)(p, x);
#endif
    store(p, x);
}

INLINE void finish_lines(void) {
#if GCC_AVX512 || GCC_AVX2
    __builtin_ia32_sfence();
#endif
}

INLINE vec load_one(const real *p) {
    integer bits;
    memcpy(&bits, p, sizeof bits);
    return splat_id(bits);
}

INLINE vec v_gt(vec a, vec b) { return (vec)(a > b); }
INLINE vec v_ge(vec a, vec b) { return (vec)(a >= b); }
INLINE vec v_eq(vec a, vec b) { return (vec)(a == b); }
INLINE vec v_ne(vec a, vec b) { return (vec)(a != b); }
INLINE vec v_same_id(vec a, vec b) { return (vec)((ivec)a == (ivec)b); }
INLINE vec v_and(vec a, vec b) { return (vec)((ivec)a & (ivec)b); }
INLINE vec v_or(vec a, vec b) { return (vec)((ivec)a | (ivec)b); }
INLINE vec v_not(vec a) { return (vec)~(ivec)a; }
INLINE vec v_abs(vec x) { return v_and(x, v_not(splat(-0.0))); }

INLINE vec v_where(vec mask, vec a, vec b) {
#if GCC_AVX2
    return X86(blendv, 256)(b, a, mask);
#else
    return v_or(v_and(mask, a), v_and(v_not(mask), b));
#endif
}

/* a > b ? a : b, so b wherever either is NaN. */
INLINE vec v_max(vec a, vec b) {
#if GCC_AVX2
    return X86(max, 256)(a, b);
#elif GCC_AVX512
    return X86(max, 512_mask)(a, b, a, -1, 4);
#else
    return v_where(v_gt(a, b), a, b);
#endif
}

INLINE vec v_max_or_nan(vec a, vec b) { return v_or(v_max(a, b), v_ne(a, a)); }

/* a < b ? a : b */
INLINE vec v_min(vec a, vec b) {
#if GCC_AVX2
    return X86(min, 256)(a, b);
#elif GCC_AVX512
    return X86(min, 512_mask)(a, b, a, -1, 4);
#else
    return v_where(v_gt(b, a), a, b);
#endif
}

INLINE vec v_fma(vec a, vec b, vec c) {
#if GCC_AVX2
    return X86(vfmadd, 256)(a, b, c);
#elif GCC_AVX512
    return X86(vfmadd, 512_mask)(a, b, c, -1, 4);
#elif __aarch64__ && !__clang__ && REAL_BITS == 32
    return vfmaq_f32(c, a, b);
#elif __aarch64__ && !__clang__
    return vfmaq_f64(c, a, b);
#elif (__FMA__ || __aarch64__) && __has_builtin(__builtin_elementwise_fma)
    return __builtin_elementwise_fma(a, b, c);
#else
    return a * b + c;
#endif
}

#define BY_LANE(name)                                             \
    INLINE vec v_##name(vec x) {                                  \
        for (int i = 0; i < LANES; i++) x[i] = LIBM(name)(x[i]);  \
        return x;                                                 \
    }
BY_LANE(sqrt)

INLINE vec v_pow(vec x, vec power) {
    for (int i = 0; i < LANES; i++) x[i] = LIBM(pow)(x[i], power[i]);
    return x;
}

#if REAL_BITS == 32
#define FRACTION_BITS 23
#define EXPONENT_BIAS 127
#define EXP_LOW (-86.6f)
#define EXP_HIGH 89.0f
#define EXP_TERMS 7
#else
#define FRACTION_BITS 52
#define EXPONENT_BIAS 1023
#define EXP_LOW (-707.7)
#define EXP_HIGH 710.0
#define EXP_TERMS 13
#endif

/* Writes x = n ln 2 + r with |r| <= ln 2 / 2. Returns e^r - 1 by its series, and 2^(n - 1), which cannot overflow. */
INLINE vec exp_parts(vec x, vec *half_power) {
    static const real inverse_factorial[] = {
        1, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880,
        1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800,
    };
    /* Adding this rounds to an integer, which is left in the low bits as a biased exponent. */
    const vec shift = splat((real)(3ull << (FRACTION_BITS - 1)) + (EXPONENT_BIAS - 1));
    x = v_min(splat(EXP_HIGH), v_max(splat(EXP_LOW), x));
    const vec shifted = v_fma(x, splat(1.4426950408889634), shift), n = shifted - shift;
    const vec r = v_fma(n, splat(2.1219444005469057e-4), v_fma(n, splat(-0.693359375), x));
    /* Two terms a step halve the chain of dependent operations, which is what an edge loop waits on. */
#define TWO_TERMS(k) v_fma(r, splat(inverse_factorial[k + 1]), splat(inverse_factorial[k]))
    vec series = TWO_TERMS(EXP_TERMS - 1);
#pragma GCC unroll 8
    for (int k = EXP_TERMS - 3; k >= 2; k -= 2) series = v_fma(series, r * r, TWO_TERMS(k));
    *half_power = (vec)((uvec)shifted << FRACTION_BITS);
    return v_fma(series, r * r, r);
}

/* A result within a factor of two of the subnormal range is zero. */
INLINE vec v_exp(vec x) {
    vec half_power;
    const vec part = exp_parts(x, &half_power), half = v_fma(part, half_power, half_power);
    return v_and(v_not(v_gt(splat(EXP_LOW), x)), half + half);
}

INLINE vec v_expm1(vec x) {
    vec half_power;
    const vec part = exp_parts(x, &half_power), half = v_fma(part, half_power, half_power - (real)0.5);
    return half + half;
}

INLINE vec v_sigmoid(vec x) { return 1 / (1 + v_exp(-x)); }

INLINE vec v_tanh(vec x) {
    const vec e = v_expm1(v_min(splat(40), x + x));
    return e / (e + 2);
}

#include "functions.h"

/* The dropout hash, equal to the one in ir/ops.py. It works on 32 bits even in 64-bit lanes. */
#define MIX(x)                                        \
    x = ((x ^ (x >> 16)) * 0x21f0aaad) & 0xffffffff;  \
    x = ((x ^ (x >> 15)) * 0x735a2d97) & 0xffffffff;  \
    x ^= x >> 15

INLINE vec survives(const real *seed_address, int64_t edge, uvec columns, integer threshold) {
    uint64_t seed;
    memcpy(&seed, seed_address, sizeof seed);
    word key = (uint32_t)(edge ^ seed);
    MIX(key);
    uvec bits = ((columns * 0x9e3779b9 + key) & 0xffffffff) ^ (word)(seed >> 32);
    MIX(bits);
    return (vec)((ivec)(bits >> 8) >= threshold);
}
