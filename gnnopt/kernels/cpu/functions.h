/* The rest of vector.h: logarithms, erf, sine and cosine. Each is within a few units in the last place. */
#if REAL_BITS == 32
#define LEAST_NORMAL 0x1p-126f
#define ROOT_OF_HALF 0x3f3504f3
#define ATANH_SERIES 2. / 3, 2. / 5, 2. / 7, 2. / 9
#define SINE_TAIL
#define PI_PARTS 3.140625f, 9.67502593994140625e-4f, 1.50995799e-7f
#else
#define LEAST_NORMAL 0x1p-1022
#define ROOT_OF_HALF 0x3fe6a09e667f3bcd
#define ATANH_SERIES 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13, 2. / 15, 2. / 17, 2. / 19, 2. / 21
#define SINE_TAIL , -1. / 1307674368000, 1. / 355687428096000, -1. / 121645100408832000., 1. / 51090942171709440000.
#define PI_PARTS 0x1.921fb544p1, 0x1.0b4611a6p-33, 0x1.3198a2e037073p-68
#endif
/* From here on, numbers are integers. */
#define WHOLE ((real)(1ull << FRACTION_BITS))

#define POLYNOMIAL(x, ...) polynomial(x, (const real[]){__VA_ARGS__}, sizeof((real[]){__VA_ARGS__}) / sizeof(real))
INLINE vec polynomial(vec x, const real *coefficients, const int count) {
    vec sum = splat(coefficients[count - 1]);
#pragma GCC unroll 16
    for (int k = count - 2; k >= 0; k--) sum = v_fma(sum, x, splat(coefficients[k]));
    return sum;
}

/* With x = 2^n m and m within a factor of sqrt 2 of one, log m = 2 atanh((m - 1) / (m + 1)). */
INLINE vec v_log(vec x) {
    const vec is_tiny = v_gt(splat(LEAST_NORMAL), x);
    const uvec bits = (uvec)v_where(is_tiny, x * WHOLE, x);
    const uvec biased = (bits - ROOT_OF_HALF + (uvec)splat(1)) >> FRACTION_BITS;
    const vec m = (vec)(bits - ((biased - EXPONENT_BIAS) << FRACTION_BITS)), s = (m - 1) / (m + 1), z = s * s;
    const vec n = v_or((vec)biased, splat(WHOLE)) - (WHOLE + EXPONENT_BIAS) - v_and(is_tiny, splat(FRACTION_BITS));
    const vec rest = v_fma(s * z, POLYNOMIAL(z, ATANH_SERIES), n * (real)-2.1219444005469057e-4);
    const vec ordinary = v_fma(n, splat(0.693359375f), rest + (s + s));
    const vec special = v_where(v_eq(x, splat(0)), splat(-INF), v_or(x, v_gt(splat(0), x)));
    return v_where(v_and(v_gt(x, splat(0)), v_gt(splat(INF), x)), ordinary, special);
}

/* The second term restores what rounding 1 + x lost. */
INLINE vec v_log1p(vec x) {
    const vec u = x + 1, lost = (x - (u - 1)) / u;
    return v_log(u) + v_and(v_eq(lost, lost), lost);
}

#if REAL_BITS == 64
BY_LANE(erf)
#else
/* Least-squares fits of erf(x) / x below one, and of log erfc from one to four. */
INLINE vec v_erf(vec x) {
    const vec size = v_abs(x);
    const vec near = x * POLYNOMIAL(x * x, 1.12837917f, -0.376126269f, 0.112835975f, -0.0268543288f, 0.00518931194f,
                                    -0.0008018855f, 7.88249712e-05f);
    const vec tail = POLYNOMIAL(v_min(splat(4), size) - 1, -1.84960551f, -2.63896745f, -0.843106415f, -0.0415714927f,
                                0.0100724612f, -0.00205062074f, 0.000318828905f, -3.26781296e-05f, 1.6140616e-06f);
    return v_where(v_ge(size, splat(1)), v_or(1 - v_exp(tail), v_and(x, splat(-0.0))), near);
}
#endif

APART vec far_sines(vec x, vec result, int is_cosine) {
    for (int i = 0; i < LANES; i++)
        if (LIBM(fabs)(x[i]) > 4096) result[i] = is_cosine ? LIBM(cos)(x[i]) : LIBM(sin)(x[i]);
    return result;
}

/* sin(x) = (-1)^n sin(x - n pi), and cos(x) = (-1)^n sin(x - (n - 1/2) pi). pi comes in parts whose products are exact. */
INLINE vec sine(vec x, const int is_cosine) {
    const real pi[] = {PI_PARTS};
    const vec shifted = v_fma(x, splat(0.3183098861837907), splat(is_cosine * 0.5f)) + WHOLE * 1.5f;
    const vec n = shifted - WHOLE * 1.5f - is_cosine * 0.5f;
    vec r = v_fma(n, splat(-pi[2]), v_fma(n, splat(-pi[1]), v_fma(n, splat(-pi[0]), x)));
    r *= POLYNOMIAL(r * r, 1, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800, 1. / 6227020800 SINE_TAIL);
    const vec result = (vec)((uvec)r ^ (uvec)shifted << (REAL_BITS - 1));
    const ivec is_far = v_abs(x) > 4096;
    integer any = 0;
    for (int i = 0; i < LANES; i++) any |= is_far[i];
    return __builtin_expect(any, 0) ? far_sines(x, result, is_cosine) : result;
}

INLINE vec v_sin(vec x) { return sine(x, 0); }
INLINE vec v_cos(vec x) { return sine(x, 1); }
