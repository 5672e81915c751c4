/* Quantised kernels. A code is one byte, less 128. kernels/codes.py describes the epilogue.
 * SMALLEST_RANGE is defined first, from that file. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define SIMD _Pragma("omp simd")
enum { FLOATS, BY_ROW, BY_COLUMN };
enum { BLOCK_ROWS = 48, TILE_ROWS = 6, PANEL = 16 };

typedef struct {
    int64_t threads, rows, width, relu, output, top;
    const float *by_row, *by_column, *addend;
    void *out;
    float *statistics;
} epilogue_t;

static inline float lesser(float a, float b) { return a < b ? a : b; }
static inline float greater(float a, float b) { return a > b ? a : b; }

/* `y` is working memory, and may be `x`. */
static void store_row(const epilogue_t *e, int64_t row, const float *x, float *y) {
    const int width = e->width;
    const float after = e->by_row[3 * e->rows + row], least = e->relu ? 0 : -INFINITY, top = e->top;
    if (e->output == FLOATS) y = (float *)e->out + row * width;
    float low = INFINITY, high = -INFINITY, poison = 0;
#pragma omp simd reduction(min : low) reduction(max : high) reduction(+ : poison)
    for (int i = 0; i < width; i++) {
        const float value = greater(least, x[i]) * after;
        y[i] = value, low = lesser(value, low), high = greater(value, high), poison += value * 0;
    }
    int8_t *restrict codes = (int8_t *)e->out + row * width;
    if (e->output == BY_ROW) {
        const float span = high - low, inverse = span > (float)SMALLEST_RANGE ? top / span : 0;
        int sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int i = 0; i < width; i++) {
            const int code = lesser(greater((y[i] - low) * inverse + 0.5f, 0), top);
            codes[i] = code - 128, sum += code;
        }
        e->statistics[row] = span / top + (poison + span * 0);
        e->statistics[e->rows + row] = low, e->statistics[2 * e->rows + row] = sum;
    } else if (e->output == BY_COLUMN) {
        const float *lows = e->by_column + 4 * width, *inverses = lows + width;
        SIMD for (int i = 0; i < width; i++) codes[i] = (int)lesser(greater((y[i] - lows[i]) * inverses[i] + 0.5f, 0), top) - 128;
        for (int i = 0; poison != 0 && i < width; i++)
            if (!isfinite(y[i])) e->statistics[i] = NAN;
    }
}

/* `sums` are of bytes. With `length`, they are products of two, summed over that many. */
static void finish_row(const epilogue_t *e, int64_t row, const int32_t *sums, uint32_t offset, int length, float *y) {
    const int width = e->width;
    const float scale = e->by_row[row], low = e->by_row[e->rows + row], count = e->by_row[2 * e->rows + row];
    const float *c = e->by_column;
    if (length) offset = 128u * ((uint32_t)count - 128u * length);
    SIMD for (int i = 0; i < width; i++) {
        const int32_t sum = sums[i] + offset + 128u * (int32_t)c[6 * width + i];
        y[i] = scale * (c[i] * sum + count * c[width + i]) + low * c[2 * width + i] + c[3 * width + i];
    }
    if (e->addend) {
        SIMD for (int i = 0; i < width; i++) y[i] += e->addend[row * width + i];
    }
    store_row(e, row, y, y);
}

/* Each entry point returns nonzero if out of memory. `work` has `bytes` for each thread. */
#define FOR_BLOCKS(bytes, ...)                                                              \
    int failed = 0;                                                                         \
    _Pragma("omp parallel num_threads(e->threads) reduction(| : failed) if (e->rows > 256)") { \
        char *const work = calloc(bytes, 1);                                                \
        failed = !work;                                                                     \
        _Pragma("omp for schedule(dynamic)")                                                \
        for (int64_t first = 0; first < e->rows; first += BLOCK_ROWS) {                     \
            const int64_t end = first + BLOCK_ROWS < e->rows ? first + BLOCK_ROWS : e->rows; \
            if (work) __VA_ARGS__                                                           \
        }                                                                                   \
        free(work);                                                                         \
    }                                                                                       \
    return failed

int quantise(const epilogue_t *e, const float *x) {
    FOR_BLOCKS(4 * e->width, {
        for (int64_t row = first; row < end; row++) store_row(e, row, x + row * e->width, (float *)work);
    });
}

int finish(const epilogue_t *e, const int32_t *sums, int64_t length) {
    FOR_BLOCKS(4 * e->width, {
        for (int64_t row = first; row < end; row++) finish_row(e, row, sums + row * e->width, 0, length, (float *)work);
    });
}

typedef int32_t ints __attribute__((vector_size(32), aligned(4)));

/* In each lane, the dot product of two pairs of 16-bit numbers. */
static inline ints dot_pairs(ints a, ints b) {
#ifdef __AVX2__
    typedef int16_t shorts __attribute__((vector_size(32)));
    return __builtin_ia32_pmaddwd256((shorts)a, (shorts)b);
#else
    typedef uint32_t words __attribute__((vector_size(32)));
    return ((ints)((words)a << 16) >> 16) * ((ints)((words)b << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
}

static inline void multiply_tile(const int32_t *a, const ints *panel, int64_t pairs, int32_t *out, int64_t stride) {
    ints sums[TILE_ROWS][2] = {{{0}}};
    for (int64_t k = 0; k < pairs; k++) {
#pragma GCC unroll 6
        for (int r = 0; r < TILE_ROWS; r++) {
            const ints pair = a[r * pairs + k] + (ints){0};
            sums[r][0] += dot_pairs(pair, panel[2 * k]), sums[r][1] += dot_pairs(pair, panel[2 * k + 1]);
        }
    }
#pragma GCC unroll 6
    for (int r = 0; r < TILE_ROWS; r++) *(ints *)(out + r * stride) = sums[r][0], *(ints *)(out + r * stride + 8) = sums[r][1];
}

/* `weights` are 16-bit, as [panels][pairs][PANEL][2]. */
int linear(const epilogue_t *e, const int8_t *x, int64_t length, const ints *weights) {
    const int64_t pairs = (length + 1) / 2, panels = (e->width + PANEL - 1) / PANEL, stride = panels * PANEL;
    FOR_BLOCKS(4 * (BLOCK_ROWS * (pairs + stride) + stride), {
        int32_t *const a = (int32_t *)work, *const sums = a + BLOCK_ROWS * pairs;
        for (int64_t row = first; row < end; row++) {
            int16_t *restrict wide = (int16_t *)(a + (row - first) * pairs);
            SIMD for (int k = 0; k < (int)length; k++) wide[k] = x[row * length + k];
        }
        for (int64_t p = 0; p < panels; p++)
            for (int64_t r = 0; r < end - first; r += TILE_ROWS)
                multiply_tile(a + r * pairs, weights + 2 * p * pairs, pairs, sums + r * stride + p * PANEL, stride);
        for (int64_t row = first; row < end; row++)
            finish_row(e, row, sums + (row - first) * stride, 0, length, (float *)(sums + BLOCK_ROWS * stride));
    });
}

static inline void add_rows(int32_t *restrict sums, int16_t *restrict run, const int8_t *x, int width,
                            const int32_t *neighbours, int64_t count) {
    memset(run, 0, 2 * width);
    int64_t j = 0;
    for (; j + 4 <= count; j += 4) {
        const int8_t *a = x + (int64_t)neighbours[j] * width, *b = x + (int64_t)neighbours[j + 1] * width;
        const int8_t *c = x + (int64_t)neighbours[j + 2] * width, *d = x + (int64_t)neighbours[j + 3] * width;
        for (int k = 8; k < 12; k++)
            for (int i = 0; i < width; i += 64) __builtin_prefetch(x + (int64_t)neighbours[j + k] * width + i);
        SIMD for (int i = 0; i < width; i++) run[i] += a[i] + b[i] + c[i] + d[i];
    }
    for (; j < count; j++) {
        const int8_t *a = x + (int64_t)neighbours[j] * width;
        SIMD for (int i = 0; i < width; i++) run[i] += a[i];
    }
    SIMD for (int i = 0; i < width; i++) sums[i] += run[i];
}

/* 256 bytes add up within 16 bits. */
int aggregate(const epilogue_t *e, const int8_t *x, const int32_t *offsets, const int32_t *neighbours) {
    FOR_BLOCKS(10 * e->width, {
        int32_t *const sums = (int32_t *)work;
        for (int64_t row = first; row < end; row++) {
            memset(sums, 0, 4 * e->width);
            for (int64_t j = offsets[row], stop = offsets[row + 1]; j < stop; j += 256)
                add_rows(sums, (int16_t *)(sums + 2 * e->width), x, e->width, neighbours + j, stop - j < 256 ? stop - j : 256);
            finish_row(e, row, sums, 128u * (offsets[row + 1] - offsets[row]), 0, (float *)(sums + e->width));
        }
    });
}

/* Planes of 64-bit words. */
int bit_product(int64_t threads, int64_t words, const uint64_t *a, int64_t a_bits, int64_t rows, const uint64_t *b,
                int64_t b_bits, int64_t columns, int64_t *out) {
#pragma omp parallel for num_threads(threads) collapse(2)
    for (int64_t r = 0; r < rows; r++)
        for (int64_t c = 0; c < columns; c++) {
            int64_t total = 0;
            for (int i = 0; i < a_bits; i++)
                for (int j = 0; j < b_bits; j++) {
                    const uint64_t *left = a + (i * rows + r) * words, *right = b + (j * columns + c) * words;
                    int64_t count = 0;
                    for (int64_t w = 0; w < words; w++) count += __builtin_popcountll(left[w] & right[w]);
                    total += count << (i + j);
                }
            out[r * columns + c] = total;
        }
    return 0;
}
