/* Codes with a scale for each column, as quant/ranges.py finds them, from what the epilogue noted of each row. */
INLINE float power_of_8(int level) { return splat_id((127 + LEVEL_BITS * level) << 23)[0]; }

/* The level of a row with each exponent. Returns whether any row's is not 0. */
static int find_levels(const epilogue_t *e, int8_t *level_of) {
    int64_t counts[EXPONENTS] = {0}, total = 0, below = 0, median = 0, any = 0;
    for (int64_t i = 0; i < EXPONENTS * e->counts[EXPONENTS * e->threads]; i++) counts[i % EXPONENTS] += e->counts[i];
    for (int i = 1; i < EXPONENTS - 1; i++) total += counts[i];
    while (2 * below < total) below += counts[++median];
    level_of[0] = level_of[EXPONENTS - 1] = 0;
    for (int i = 1; i < EXPONENTS - 1; i++) {
        const int level = (i - median) / LEVEL_BITS;
        level_of[i] = level < -LEVELS / 2 ? -LEVELS / 2 : LESSER(level, LEVELS / 2 - 1);
        any |= counts[i] && level;
    }
    return any;
}

/* A vector of columns: their two extremes, and then the sample. */
typedef struct {
    vec rows[2 + SAMPLED_ROWS], unit;
    int64_t count;
    float top, sampled_share;
} sample_t;

APART vec error_of(const sample_t *s, vec scale, vec low) {
    const vec zero = {0}, inverse = v_and(v_gt(scale, splat(SMALLEST_RANGE)), 1 / scale), top = splat(s->top);
    const float weight = (s->top + 1) * (1 << 20);
    vec tails = zero;
    ivec total = {0};
    for (int64_t k = 0; k < 2 + s->count; k++) {
        const ivec code = __builtin_convertvector(v_min(v_max((s->rows[k] - low) * inverse + 0.5f, zero), top), ivec);
        const vec miss = (__builtin_convertvector(code, vec) * scale + low - s->rows[k]) * s->unit, error = miss * miss * weight;
        if (k < 2) tails += error;
        else total += __builtin_convertvector(v_min(error, splat(GREATEST_ERROR)), ivec);
    }
    return __builtin_convertvector(total, vec) + tails * s->sampled_share;
}

INLINE vec load_first(const float *p, int64_t count) {
    vec x = {0};
    if (count == LANES) return load(p);
    return memcpy(&x, p, 4 * count), x;
}

/* Of the vector of columns from `column` on. `picked` are the rows of the sample, and `count` is 0 if none is needed. */
static void find_range(const epilogue_t *e, const float *x, const int8_t *level_of, const int64_t *picked,
                       int64_t count, int64_t candidates, int64_t column) {
    const int64_t lanes = LESSER(LANES, e->width - column), padded = padded_width(e);
    const vec zero = {0};
    vec low = splat(INF), high = -low;
    for (int64_t i = 0; i < EXPONENTS * e->counts[EXPONENTS * e->threads]; i++) {
        if (!e->counts[i]) continue;
        const float *const extremes = e->extremes + i * 2 * padded + column, factor = power_of_8(-level_of[i % EXPONENTS]);
        low = v_min(low, load(extremes) * factor), high = v_max(high, load(extremes + padded) * factor);
    }
    const vec span = high - low;
    sample_t s;
    s.rows[0] = low, s.rows[1] = high, s.unit = 1 / v_max(span, splat(SMALLEST_RANGE));
    s.count = count, s.top = e->top, s.sampled_share = (float)count / (float)e->rows;
    ivec total = {0};
    for (int64_t k = 0; k < count; k++) {
        const int64_t row = picked[k];
        const vec value = v_max(splat(e->relu ? 0 : -INF), load_first(x + row * e->width + column, lanes));
        s.rows[2 + k] = value * (e->after ? e->after[row] : 1) * power_of_8(-level_of[e->exponents[row]]);
        total += __builtin_convertvector(v_min(v_max((s.rows[2 + k] - low) * s.unit * 65536, zero), splat(65536)), ivec);
    }
    const vec mean = __builtin_convertvector(total, vec) / (float)(count * 65536);
    vec best_scale = span / s.top, best_low = low, least = splat(INF);
    float share = 1;
    for (int64_t i = 0; count && i < candidates; i++, share *= (float)NARROWING) {
        const vec scale = span * share / s.top, from = low + v_max(v_min(mean - 0.5f * share, splat(1 - share)), zero) * span;
        const vec error = error_of(&s, scale, from), is_better = v_gt(least, error);
        best_scale = v_where(is_better, scale, best_scale), best_low = v_where(is_better, from, best_low);
        least = v_where(is_better, error, least);
    }
    store_first(e->statistics + column, best_scale, lanes), store_first(e->statistics + e->width + column, best_low, lanes);
}

JOB(find_ranges,
    const epilogue_t *e; const float *x; const int8_t *level_of; const int64_t *picked; int64_t count, candidates;) {
    FOR_OWN(i, (j.e->width + LANES - 1) / LANES) find_range(j.e, j.x, j.level_of, j.picked, j.count, j.candidates, i * LANES);
}

/* `e` has the notes on the rows of `x`, of which there are some. Its exponents become the levels, and the first count
 * says whether any is not 0. */
int quantise_by_columns(const epilogue_t *e, const float *x, int64_t candidates) {
    const int64_t count = candidates > 1 ? LESSER(e->rows, SAMPLED_ROWS) : 0;
    int64_t picked[SAMPLED_ROWS];
    int8_t level_of[EXPONENTS];
    const int has_levels = find_levels(e, level_of);
    for (int64_t k = 0; k < count; k++) picked[k] = k * SAMPLE_STRIDE % e->rows;
    SHARE(e->rows > 256 && e->width > 4 * LANES ? e->threads : 1, find_ranges, e, x, level_of, picked, count, candidates);

    /* A thread that ends first may mark a scale as NaN before another has read it. */
    float *const ranges = malloc(4 * (2 * e->width + has_levels * e->rows)), *const after = ranges + 2 * e->width;
    if (!ranges) return 1;
    epilogue_t plain = *e;
    plain.ranges = memcpy(ranges, e->statistics, 8 * e->width), plain.counts = 0;
    if (has_levels) plain.after = after;
    for (int64_t row = 0; has_levels && row < e->rows; row++) {
        const int level = level_of[e->exponents[row]];
        e->exponents[row] = level, after[row] = (e->after ? e->after[row] : 1) * power_of_8(-level);
    }
    const int failed = quantise(&plain, x);
    free(ranges);
    e->counts[0] = has_levels;
    return failed;
}
