/* Numbers that are stored in 16 bits and computed in 32. It follows vector.h, whose loads and stores then go by the
 * type of their pointer. No instruction for bfloat16 is needed: it is the upper half of a float. */
typedef struct { uint16_t bits; } bfloat16;
typedef struct { uint16_t bits; } float16;
typedef short halves __attribute__((vector_size(VECTOR_BYTES / 2), aligned(2)));

INLINE uvec extended(halves x) {
#if GCC_AVX512
    return (uvec)__builtin_ia32_pmovzxwd512_mask(x, (ivec){0}, -1);
#elif GCC_AVX2
    return (uvec)__builtin_ia32_pmovzxwd256(x);
#else
    typedef uint16_t positive __attribute__((vector_size(VECTOR_BYTES / 2)));
    return __builtin_convertvector((positive)x, uvec);
#endif
}

INLINE halves truncated(uvec x) { return __builtin_convertvector(x, halves); }
INLINE uvec either(ivec mask, uvec a, uvec b) { return (uvec)v_where((vec)mask, (vec)a, (vec)b); }

INLINE vec from_bfloat16(halves x) { return (vec)(extended(x) << 16); }

/* To the nearest, and ties to even, as torch rounds. */
INLINE halves to_bfloat16(vec x) {
    const uvec bits = (uvec)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) | (uvec)v_ne(x, x);
#if GCC_AVX2
    typedef long long quads __attribute__((vector_size(32)));
    const quads packed = __builtin_ia32_permdi256((quads)__builtin_ia32_packusdw256((ivec)(rounded >> 16), (ivec){0}), 8);
    return *(const halves *)&packed;
#else
    return truncated(rounded >> 16);
#endif
}

INLINE vec load_bfloat16(const bfloat16 *p) {
#if GCC_AVX2
    /* The broadcast is part of the load, which leaves one instruction where widening and shifting take two. */
    typedef char bytes __attribute__((vector_size(32)));
#define UPPER(i) -1, -1, 2 * i, 2 * i + 1
    const bytes places = {UPPER(0), UPPER(1), UPPER(2), UPPER(3), UPPER(4), UPPER(5), UPPER(6), UPPER(7)};
    return (vec)__builtin_ia32_pshufb256((bytes)__builtin_ia32_vbroadcastf128_ps256((const void *)p), places);
#else
    return from_bfloat16(*(const halves *)p);
#endif
}

#if GCC_AVX512
INLINE vec from_float16(halves x) { return __builtin_ia32_vcvtph2ps512_mask(x, (vec){0}, -1, 4); }
INLINE halves to_float16(vec x) { return __builtin_ia32_vcvtps2ph512_mask(x, 0, (halves){0}, -1); }
#elif GCC_AVX2 && __F16C__
INLINE vec from_float16(halves x) { return __builtin_ia32_vcvtph2ps256(x); }
INLINE halves to_float16(vec x) { return __builtin_ia32_vcvtps2ph256(x, 0); }
#elif __aarch64__ && !__clang__ && VECTOR_BYTES == 16
INLINE vec from_float16(halves x) { return vcvt_f32_f16((float16x4_t)x); }
INLINE halves to_float16(vec x) { return (halves)vcvt_f16_f32(x); }
#else
/* The exponents' biases differ by 112. A subnormal number is the difference of two normal ones. */
INLINE vec from_float16(halves x) {
    const uvec bits = extended(x), size = (bits & 0x7fff) << 13;
    const uvec small = (uvec)((vec)(size + (113 << 23)) - 0x1p-14f);
    const uvec finite = either((ivec)size < 1 << 23, small, size + (112 << 23));
    return (vec)(either((ivec)size < 31 << 23, finite, size | 0x7f800000) | (bits & 0x8000) << 16);
}

INLINE halves to_float16(vec x) {
    const uvec size = (uvec)v_abs(x), small = (uvec)((vec)size + 0.5f) - (126 << 23);
    const uvec finite = either((ivec)size < 113 << 23, small, (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13);
    const uvec beyond = ((uvec)(x != x) & 0x200) | 0x7c00;
    return truncated(either((ivec)size < 143 << 23, finite, beyond) | ((uvec)x >> 16 & 0x8000));
}
#endif

/* n is 2, 4 or 8. */
INLINE halves repeated(const void *p, int n) {
    typedef uint64_t quads __attribute__((vector_size(VECTOR_BYTES / 2)));
    uint64_t words[2] = {0};
    memcpy(words, p, 2 * n);
    quads all = (n == 2 ? 0x100000001 : 1) * words[0] + (quads){0};
    for (int i = 1; n == 8 && i < LANES / 4; i += 2) all[i] = words[1];
    return (halves)all;
}

INLINE vec load_float16(const float16 *p) { return from_float16(*(const halves *)p); }
INLINE vec load_one_bfloat16(const bfloat16 *p) { return splat_id((word)p->bits << 16); }
INLINE vec load_one_float16(const float16 *p) { return from_float16((short)p->bits + (halves){0}); }

#define ACCESSES(type)                                                                          \
    INLINE void store_##type(type *p, vec x) { *(halves *)p = to_##type(x); }                   \
    INLINE void store_first_##type(type *p, vec x, int n) {                                     \
        const halves narrow = to_##type(x);                                                     \
        memcpy(p, &narrow, 2 * n);                                                              \
    }                                                                                           \
    INLINE void widen_##type(real *into, const type *from, int64_t n) {                         \
        int64_t i = 0;                                                                          \
        for (; i + LANES <= n; i += LANES) store(into + i, load_##type(from + i));              \
        if (i && i < n) store(into + n - LANES, load_##type(from + n - LANES));                 \
        else for (; i < n; i++) into[i] = load_one_##type(from + i)[0];                         \
    }                                                                                           \
    INLINE void narrow_##type(type *into, const real *from, int64_t n) {                        \
        int64_t i = 0;                                                                          \
        for (; i + LANES <= n; i += LANES) store_##type(into + i, load(from + i));              \
        if (i && i < n) store_##type(into + n - LANES, load(from + n - LANES));                 \
        else for (; i < n; i++) store_first_##type(into + i, load_one(from + i), 1);            \
    }
ACCESSES(bfloat16)
ACCESSES(float16)

#define BY_TYPE(p, name) _Generic(*(p), bfloat16: name##_bfloat16, float16: name##_float16, default: name)
#define load(p) BY_TYPE(p, load)(p)
#define load_one(p) BY_TYPE(p, load_one)(p)
#define store(p, x) BY_TYPE(p, store)(p, x)
#define store_first(p, x, n) BY_TYPE(p, store_first)(p, x, n)
#undef LOAD_REPEATED
#define LOAD_REPEATED(p, n, ...)                                                                   \
    _Generic(*(p), bfloat16: from_bfloat16(repeated(p, n)), float16: from_float16(repeated(p, n)), \
             default: LOAD_REPEATED_REALS((const real *)(p), n, __VA_ARGS__))
