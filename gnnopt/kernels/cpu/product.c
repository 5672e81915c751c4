/* Products of a tall float32 matrix with a small one, which is what a layer's dense work on nodes is. */
#define REAL_BITS 32
#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#else
#define VECTOR_BYTES 32
#endif
#include "vector.h"

enum { TILE_ROWS = 6, PANEL = 2 * LANES, BLOCK_ROWS = 96, SLICES = 16 };

/* c[r][0 .. PANEL) = start[r] + sum over k of a[r][k] b[k], for the first `rows` r. Each array has its own strides. */
INLINE void tile(int rows, int64_t length, const real *a, int64_t a_row, int64_t a_step, const real *b, int64_t b_step,
                 const real *start, int64_t start_row, const real *bias, real *c, int64_t c_row) {
    vec sums[TILE_ROWS][2] = {{{0}}};
    for (int64_t k = 0; k < length; k++, a += a_step, b += b_step) {
        const vec left = load(b), right = load(b + LANES);
#pragma GCC unroll 6
        for (int r = 0; r < rows; r++) {
            const vec x = splat(a[r * a_row]);
            sums[r][0] = v_fma(x, left, sums[r][0]), sums[r][1] = v_fma(x, right, sums[r][1]);
        }
    }
#pragma GCC unroll 6
    for (int r = 0; r < rows; r++) {
#pragma GCC unroll 2
        for (int h = 0; h < 2; h++) {
            if (bias) sums[r][h] += load(bias + h * LANES);
            store(c + r * c_row + h * LANES, start ? sums[r][h] + load(start + r * start_row + h * LANES) : sums[r][h]);
        }
    }
}

/* Covers `count` rows from r with tiles whose height the compiler knows. */
#define FOR_TILES(count, ...)                                                          \
    {                                                                                  \
        int64_t r = 0;                                                                 \
        for (; r + TILE_ROWS <= (count); r += TILE_ROWS) tile(TILE_ROWS, __VA_ARGS__); \
        for (; r + 4 <= (count); r += 4) tile(4, __VA_ARGS__);                         \
        for (; r < (count); r++) tile(1, __VA_ARGS__);                                 \
    }

int panel(void) { return PANEL; }

/* y = x w + bias + addend, where the last two may be null and `width` is a multiple of PANEL. */
void multiply(int64_t threads, int64_t rows, int64_t length, int64_t width, const real *x, const real *w,
              const real *bias, const real *addend, real *y) {
#pragma omp parallel for num_threads(threads) schedule(dynamic, 8)
    for (int64_t first = 0; first < rows; first += BLOCK_ROWS) {
        const int64_t count = rows - first < BLOCK_ROWS ? rows - first : BLOCK_ROWS;
        for (int64_t p = 0; p < width; p += PANEL)
            FOR_TILES(count, length, x + (first + r) * length, length, 1, w + p, width,
                      addend ? addend + (first + r) * width + p : 0, width, bias ? bias + p : 0,
                      y + (first + r) * width + p, width)
    }
}

/* For each of SLICES runs of rows, adds x' g to its first `length` rows of `sums`, and g's column sums to the last. */
void multiply_transposed(int64_t threads, int64_t rows, int64_t length, int64_t width, const real *x, const real *g, real *sums) {
    static const real one = 1;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (int slice = 0; slice < SLICES; slice++) {
        real *const out = sums + slice * (length + 1) * width, *const last = out + length * width;
        for (int64_t first = rows * slice / SLICES, end = rows * (slice + 1) / SLICES; first < end; first += BLOCK_ROWS) {
            const int64_t count = end - first < BLOCK_ROWS ? end - first : BLOCK_ROWS;
            for (int64_t p = 0; p < width; p += PANEL) {
                const real *const b = g + first * width + p;
                FOR_TILES(length, count, x + first * length + r, 1, length, b, width, out + r * width + p, width, 0, out + r * width + p, width)
                tile(1, count, &one, 0, 0, b, width, last + p, 0, 0, last + p, 0);
            }
        }
    }
}
