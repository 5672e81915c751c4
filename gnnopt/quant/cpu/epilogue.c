/* What every quantised kernel does to a row of results, as quant/codes.py describes. That file also has the layout of
 * codes in words. integer.py joins this folder's C files into one library, and defines Python's constants for it. */
#if __AVX512BW__
#define VECTOR_BYTES 64
#define EACH_LANE(f, s) f(0, s), f(1, s), f(2, s), f(3, s), f(4, s), f(5, s), f(6, s), f(7, s), \
                        f(8, s), f(9, s), f(10, s), f(11, s), f(12, s), f(13, s), f(14, s), f(15, s)
#elif __AVX2__
#define VECTOR_BYTES 32
#define EACH_LANE(f, s) f(0, s), f(1, s), f(2, s), f(3, s), f(4, s), f(5, s), f(6, s), f(7, s)
#else
#define VECTOR_BYTES 16
#define EACH_LANE(f, s) f(0, s), f(1, s), f(2, s), f(3, s)
#endif
#define REAL_BITS 32
#include "vector.h"
#include "threads.h"

#define VECTOR_OF(type, bytes) type __attribute__((vector_size(bytes), aligned(4)))
#define UNROLL_ALL _Pragma("GCC unroll 8")
#define ROUND_UP(x, step) (((x) + (step) - 1) / (step) * (step))
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define PARTNER(lane, distance) (lane ^ distance)

typedef VECTOR_OF(uint32_t, VECTOR_BYTES) u32v;
typedef VECTOR_OF(uint16_t, VECTOR_BYTES) u16v;
typedef VECTOR_OF(uint8_t, VECTOR_BYTES) u8v;

/* Leaves the result in every lane. */
#define FOLD_AT(x, combine, distance) \
    if (distance < LANES) x = combine(x, SHUFFLE(x, x, EACH_LANE(PARTNER, distance % LANES)))
#define FOLD(x, combine) \
    do { FOLD_AT(x, combine, 8); FOLD_AT(x, combine, 4); FOLD_AT(x, combine, 2); FOLD_AT(x, combine, 1); } while (0)
#define PLUS(a, b) ((a) + (b))

/* Covers a multiple of four words with vectors of the type `piece`, each from word `j`. */
#define IN_PIECES(words, ...)                                  \
    do {                                                       \
        int64_t j = 0;                                         \
        for (; j + LANES <= (words); j += LANES) {             \
            typedef u32v piece;                                \
            __VA_ARGS__                                        \
        }                                                      \
        for (; j < (words); j += 4) {                          \
            typedef VECTOR_OF(uint32_t, 16) piece;             \
            __VA_ARGS__                                        \
        }                                                      \
    } while (0)

enum { FLOATS, BY_ROW, BY_COLUMN };
enum { EXPONENTS = 256 };

typedef struct {
    int64_t threads, rows, width, relu, output, top, words, slot;
    const float *of_rows, *degree, *of_columns, *before, *bias, *addend, *after, *ranges; /* Or null. */
    void *out;
    float *statistics;
    /* Only add fields here: exported files bring a library that reads those above. */
    const int8_t *levels; /* Of the rows that are summed, or null. */
    /* What an output of floats notes for ranges.c, or null. It then needs no `out`. */
    uint8_t *exponents; /* Of each row's greatest magnitude. */
    int64_t *counts;    /* [threads, EXPONENTS] of those, zero at first; then how many threads took part. */
    float *extremes;    /* [threads, EXPONENTS, 2, padded] of the rows with each exponent, set only where there are any. */
} epilogue_t;

INLINE int64_t padded_width(const epilogue_t *e) { return ROUND_UP(e->words * 32 / e->slot, 16); }

/* One thread's. Its rows are `padded` to whole vectors, and to all the codes that an output's words have room for. */
typedef struct {
    epilogue_t e;
    int64_t padded;
    float *by_column; /* The table c. */
    float *poison;    /* NaN for each column that has held NaN or infinity. */
    float *y, *copy;
    void *spare;
    vec is_real; /* The lanes of a row's last vector that hold columns. */
} worker_t;

APART int hire(worker_t *w, const epilogue_t *e, int64_t spare_bytes) {
    const int64_t padded = padded_width(e), bytes = 9 * 4 * padded + ROUND_UP(spare_bytes, 64);
    float *const memory = aligned_alloc(64, bytes);
    *w = (worker_t){*e, padded, memory};
    if (!memory) return 0;
    memset(memory, 0, bytes);
    w->poison = memory + 6 * padded, w->y = memory + 7 * padded, w->copy = memory + 8 * padded, w->spare = memory + 9 * padded;
    const int64_t width = e->width;
    for (int i = 0; e->of_columns && i < (e->of_rows ? 3 : 2); i++) memcpy(memory + i * padded, e->of_columns + i * width, 4 * width);
    if (e->bias) memcpy(memory + 3 * padded, e->bias, 4 * width);
    for (int64_t i = 0; e->ranges && i < width; i++)
        memory[4 * padded + i] = e->ranges[width + i], memory[5 * padded + i] = e->ranges[i] > (float)SMALLEST_RANGE ? 1 / e->ranges[i] : 0;
    if (e->counts) {
        const int64_t first = EXPONENTS * __atomic_fetch_add(e->counts + EXPONENTS * e->threads, 1, __ATOMIC_RELAXED);
        w->e.counts += first, w->e.extremes += first * 2 * padded;
    }
    w->is_real = (vec)((ivec){EACH_LANE(PARTNER, 0)} <= (int32_t)((e->width - 1) % LANES));
    return 1;
}

APART void dismiss(worker_t *w) {
    for (int64_t i = 0; w->by_column && i < w->e.width; i++)
        if (w->poison[i] != 0) __atomic_store(w->e.statistics + i, w->poison + i, __ATOMIC_RELAXED);
    free(w->by_column);
}

/* For a job with a flag `failed`. The body sees `w`, and rows from `first` to `end`. */
#define FOR_BLOCKS(block, spare_bytes, ...)                                                                       \
    worker_t worker, *const w = &worker;                                                                          \
    const int is_hired = hire(w, e, spare_bytes);                                                                 \
    if (!is_hired) RAISE_FLAG(j.failed);                                                                          \
    FOR_CLAIMED(pair, (e->rows + 2 * block - 1) / (2 * block))                                                    \
        for (int64_t first = 2 * block * pair; first < LESSER(2 * block * (pair + 1), e->rows); first += block) { \
            const int64_t end = LESSER(first + block, e->rows);                                                   \
            if (is_hired) __VA_ARGS__                                                                             \
        }                                                                                                         \
    dismiss(w)

/* Each entry point returns nonzero if out of memory. */
#define RETURN_FROM_JOB(name, ...)                                           \
    int failed = 0;                                                          \
    SHARE(e->rows > 256 ? e->threads : 1, name, e, __VA_ARGS__, &failed);    \
    return failed

/* A row that can be read in whole vectors. */
INLINE const float *row_of(const worker_t *w, const float *matrix, int64_t row) {
    const int64_t width = w->e.width;
    return (w->e.rows - row - 1) * width >= LANES ? matrix + row * width : memcpy(w->copy, matrix + row * width, 4 * width);
}

INLINE void pack_row(const uint32_t *codes, uint32_t *out, int64_t words, int slot) {
    IN_PIECES(words, {
        piece packed = *(const piece *)(codes + j);
        _Pragma("GCC unroll 16") for (int k = 1; k < 32 / slot; k++) packed |= *(const piece *)(codes + k * words + j) << k * slot;
        *(piece *)(out + j) = packed;
    });
}

/* A row's level is known only when all rows are, so extremes are kept apart by what it will depend on. */
INLINE void note_row(const worker_t *w, int64_t row, const float *y, int64_t last) {
    vec greatest = v_and(v_and(load(y + last), w->is_real), splat(INF));
    for (int64_t i = 0; i < last; i += LANES) greatest = v_max(greatest, v_and(load(y + i), splat(INF)));
    FOLD(greatest, v_max);
    const int64_t exponent = w->e.exponents[row] = ((ivec)greatest)[0] >> 23;
    float *const low = w->e.extremes + exponent * 2 * w->padded, *const high = low + w->padded;
    if (!w->e.counts[exponent]++) memcpy(low, y, 4 * (last + LANES)), memcpy(high, y, 4 * (last + LANES));
    for (int64_t i = 0; i <= last; i += LANES) {
        const vec value = load(y + i);
        store(low + i, v_min(load(low + i), value)), store(high + i, v_max(load(high + i), value));
    }
}

/* From the activation on. `upcoming` is a row to fetch meanwhile. */
APART void store_row(const worker_t *w, int64_t row, const float *x, const float *upcoming) {
    const epilogue_t *const e = &w->e;
    const int64_t width = e->width, last = (width - 1) / LANES * LANES;
    const vec after = splat(e->after ? e->after[row] : 1), least = splat(e->relu ? 0 : -INF), zero = {0};
    const float top = e->top;
    float *const y = w->y;
#define ACTIVATED(i) (v_max(least, load(x + (i))) * after)
    if (e->output == FLOATS) {
        for (int64_t i = 0; i < width; i += LANES) __builtin_prefetch(upcoming + i), store(y + i, ACTIVATED(i));
        if (e->out) memcpy((float *)e->out + row * width, y, 4 * width);
        if (e->counts) note_row(w, row, y, last);
        return;
    }
    if (e->output == BY_COLUMN) {
        const float *const lows = w->by_column + 4 * w->padded, *const inverses = lows + w->padded;
        float *const poison = w->poison;
        for (int64_t i = 0; i < width; i += LANES) {
            const vec value = ACTIVATED(i), place = (value - load(lows + i)) * load(inverses + i) + 0.5f;
            __builtin_prefetch(upcoming + i);
            store(poison + i, v_fma(value, zero, load(poison + i)));
            *(ivec *)(y + i) = __builtin_convertvector(v_min(v_max(place, zero), splat(top)), ivec);
        }
    } else {
        const vec tail = ACTIVATED(last);
        vec low = v_where(w->is_real, tail, splat(tail[0])), high = low, poison = low * zero;
        for (int64_t i = 0; i < last; i += LANES) {
            const vec value = ACTIVATED(i);
            store(y + i, value), low = v_min(low, value), high = v_max(high, value), poison = v_fma(value, zero, poison);
        }
        FOLD(low, v_min);
        FOLD(high, v_max);
        FOLD(poison, PLUS);
        store(y + last, v_where(w->is_real, tail, low));
        const float span = high[0] - low[0], scale = span / top + (poison[0] + span * 0);
        const vec inverse = splat(span > (float)SMALLEST_RANGE ? top / span : 0);
        /* Codes need no clipping: rounding errors are far below a half. */
        ivec sum = {0};
        if (scale != scale) memset(y, 0, 4 * (last + LANES));
        else for (int64_t i = 0; i < width; i += LANES) {
            __builtin_prefetch(upcoming + i);
            sum += *(ivec *)(y + i) = __builtin_convertvector((load(y + i) - low) * inverse + 0.5f, ivec);
        }
        FOLD(sum, PLUS);
        e->statistics[row] = scale, e->statistics[e->rows + row] = low[0], e->statistics[2 * e->rows + row] = sum[0];
    }
    uint32_t *const codes = (uint32_t *)y, *const out = (uint32_t *)e->out + row * e->words;
    e->slot == 8 ? pack_row(codes, out, e->words, 8) : e->slot == 4 ? pack_row(codes, out, e->words, 4) : pack_row(codes, out, e->words, 2);
}

/* `sums` can be read in whole vectors. Each lacks `offset`, and its part of `more` if there is that. `count` is r2. */
APART void finish_row(const worker_t *w, int64_t row, const uint32_t *sums, uint32_t offset, const float *more, float count) {
    const int64_t width = w->e.width, rows = w->e.rows, padded = w->padded;
    const float *const r = w->e.of_rows, *const c = w->by_column, *const addend = w->e.addend ? row_of(w, w->e.addend, row) : 0;
    const float before = w->e.before ? w->e.before[row] : 1;
    const float scale = r ? r[row] * before : before, low = r ? r[rows + row] * before : before;
    float *const y = w->y;
    for (int64_t i = 0; i < width; i += LANES) {
        vec sum = __builtin_convertvector((ivec)(*(const u32v *)(sums + i) + offset), vec);
        if (more) sum += load(more + i);
        const vec value = scale * (load(c + i) * sum + count * load(c + padded + i)) + low * load(c + 2 * padded + i) + load(c + 3 * padded + i);
        store(y + i, addend ? value + load(addend + i) : value);
    }
    store_row(w, row, y, y);
}

JOB(quantise_blocks, const epilogue_t *e; const float *x; int *failed;) {
    const epilogue_t *const e = j.e;
    const float *const x = j.x;
    const int64_t ahead = 1 + 1024 / e->width;
    FOR_BLOCKS(64, 0, {
        for (int64_t row = first; row < end; row++)
            store_row(w, row, row_of(w, x, row), x + LESSER(row + ahead, e->rows - 1) * e->width);
    });
}

int quantise(const epilogue_t *e, const float *x) {
    RETURN_FROM_JOB(quantise_blocks, x);
}
