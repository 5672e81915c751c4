/* Products of a tall matrix, a row for each node or edge, with a small one of DEPTH rows and WIDTH columns.
 * Those two, REAL_BITS and VECTOR_BYTES are defined first.
 *
 * A general GEMM copies both operands into tiles. Here the tall one is read once, where it lies, and fetched a block
 * ahead. The order of every sum follows from the shapes alone, so the number of threads changes no bit. */
#include "vector.h"

/* A tile of the result stays in registers: 12 of AVX2's 16, or 24 of the 32 in AVX-512 and NEON. */
#if VECTOR_BYTES == 64 || __aarch64__
enum { VECTORS = 4 };
#else
enum { VECTORS = 2 };
#endif
enum { TILE = 6, PANEL = VECTORS * LANES, LINE = 64 / sizeof(real) };
enum { BLOCK = 8 * TILE, SUMMED = 64, STRIP = 16 * TILE, GROUP_ROWS = 512, MAX_GROUPS = 256 };

#define UNROLLED _Pragma("GCC unroll 6")

INLINE int64_t pieces(int64_t count, int64_t size) { return (count + size - 1) / size; }
INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t columns_from(int64_t first) { return WIDTH % PANEL && first + PANEL > WIDTH ? WIDTH % PANEL : PANEL; }
static real *allocate(int64_t count) { return aligned_alloc(64, pieces(count, LINE) * 64); }

/* Part of a matrix, to be prefetched a few lines at a time between tiles. */
typedef struct {
    const real *row;
    int64_t rows, columns, stride, lines, column;
} ahead_t;

INLINE ahead_t ahead(const real *first, int64_t rows, int64_t columns, int64_t stride, int64_t steps) {
    if (columns == stride && rows > 0) columns *= rows, rows = 1;
    return (ahead_t){first, rows, columns, stride, pieces(rows * pieces(columns, LINE), steps), 0};
}

INLINE void fetch(ahead_t *next) {
    for (int64_t i = 0; i < next->lines && next->rows > 0; i++) {
        __builtin_prefetch(next->row + next->column, 0, 2);
        if ((next->column += LINE) >= next->columns) next->column = 0, next->row += next->stride, next->rows--;
    }
}

/* result[i] = start[i] + the sum over p of a[i * a_row + p * a_step] * panel[p], for the first `rows` of a tile. */
typedef struct {
    int64_t rows, depth, a_row, a_step, start_row, result_row;
    const real *a, *panel, *start;
    real *result;
} tile_t;

INLINE void multiply_vectors(const tile_t t, const int vectors) {
    vec sums[TILE][VECTORS] = {0};
    const real *a[TILE];
    /* Rows past the end repeat the last, and are dropped. */
    UNROLLED for (int i = 0; i < TILE; i++) a[i] = t.a + least(i, t.rows - 1) * t.a_row;
#pragma GCC unroll 2
    for (int64_t p = 0; p < t.depth; p++) {
        UNROLLED for (int i = 0; i < TILE; i++) {
            const vec factor = splat(a[i][p * t.a_step]);
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[i][v] = v_fma(factor, load(t.panel + p * PANEL + v * LANES), sums[i][v]);
        }
    }
    UNROLLED for (int i = 0; i < TILE; i++) {
        if (i >= t.rows) break;
        UNROLLED for (int v = 0; v < vectors; v++)
            store(t.result + i * t.result_row + v * LANES, load(t.start + i * t.start_row + v * LANES) + sums[i][v]);
    }
}

/* Writes whole vectors, as few as cover `columns`. With all its rows, a tile needs but one pointer to them. */
INLINE void multiply(tile_t t, int64_t columns) {
    enum { LAST = (WIDTH - 1) % PANEL / LANES + 1 };
    if (WIDTH < PANEL || (LAST < VECTORS && columns < PANEL)) multiply_vectors(t, LAST);
    else if (t.rows < TILE) multiply_vectors(t, VECTORS);
    else t.rows = TILE, multiply_vectors(t, VECTORS);
}

/* y = x matrix + bias, or + addend, which has a row for each of y's. At most one is given.
 * Returns nonzero if out of memory. */
int product(int64_t threads, int64_t rows, int64_t depth_stride, int64_t width_stride,
            const real *x, const real *matrix, const real *bias, const real *addend, real *y) {
    const int64_t panels = pieces(WIDTH, PANEL), panel_size = (DEPTH + 1) * PANEL, steps = panels * BLOCK / TILE;
    real *const packed = allocate(panels * panel_size);
    if (!packed) return 1;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (int64_t panel = 0; panel < panels; panel++) {
            real *const into = memset(packed + panel * panel_size, 0, panel_size * sizeof(real));
            const int64_t first = panel * PANEL, columns = columns_from(first);
            for (int64_t p = 0; p < DEPTH; p++)
                for (int64_t c = 0; c < columns; c++)
                    into[p * PANEL + c] = matrix[p * depth_stride + (first + c) * width_stride];
            if (bias) memcpy(into + DEPTH * PANEL, bias + first, columns * sizeof(real));
        }
#pragma omp for schedule(guided, 2) nowait
        for (int64_t block = 0; block < rows; block += BLOCK) {
            const int64_t end = least(block + BLOCK, rows), later = least(BLOCK, rows - end);
            ahead_t next_x = ahead(x + end * DEPTH, later, DEPTH, DEPTH, steps);
            ahead_t next_y = ahead(y + end * WIDTH, later, WIDTH, WIDTH, steps);
            ahead_t next_addend = ahead(addend ? addend + end * WIDTH : y, addend ? later : 0, WIDTH, WIDTH, steps);
            for (int64_t first = 0; first < WIDTH; first += PANEL) {
                const real *const panel = packed + first / PANEL * panel_size;
                const int64_t columns = columns_from(first), ragged = columns < PANEL && WIDTH % LANES;
                for (int64_t row = block; row < end; row += TILE) {
                    real spare[TILE * PANEL], *const into = y + row * WIDTH + first;
                    tile_t tile = {least(TILE, end - row), DEPTH, DEPTH, 1, 0, ragged ? PANEL : WIDTH,
                                   x + row * DEPTH, panel, panel + DEPTH * PANEL, ragged ? spare : into};
                    const real *const onto = addend ? addend + row * WIDTH + first : 0;
                    if (onto && !ragged) tile.start = onto, tile.start_row = WIDTH;
                    fetch(&next_x), fetch(&next_y), fetch(&next_addend);
                    multiply(tile, columns);
                    for (int64_t i = 0; ragged && i < tile.rows; i++) {
                        for (int c = 0; onto && c < WIDTH % PANEL; c++) spare[i * PANEL + c] += onto[i * WIDTH + c];
                        memcpy(into + i * WIDTH, spare + i * PANEL, WIDTH % PANEL * sizeof(real));
                    }
                }
            }
        }
    }
    free(packed);
    return 0;
}

/* Copies the rows of a panel together, padded with zeros, and adds them to `sum` if there is one. */
INLINE void pack(real *panel, const real *from, int64_t rows, int64_t columns, real *sum) {
    if (columns < PANEL) memset(panel, 0, rows * PANEL * sizeof(real));
    vec sums[VECTORS] = {0};
    for (int64_t p = 0; p < rows; p++) {
        if (columns < PANEL) memcpy(panel + p * PANEL, from + p * WIDTH, WIDTH % PANEL * sizeof(real));
        else UNROLLED for (int c = 0; c < PANEL; c += LANES) store(panel + p * PANEL + c, load(from + p * WIDTH + c));
    }
    if (!sum) return;
    for (int64_t p = 0; p < rows; p++)
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[v] += load(panel + p * PANEL + v * LANES);
    UNROLLED for (int v = 0; v < VECTORS; v++) store(sum + v * LANES, load(sum + v * LANES) + sums[v]);
}

/* The gradients of `product`'s matrix and bias, from that of y. The bias may be null.
 *
 * A task takes a group of rows and a strip of x's columns. Its sums go to the group's own copy of the result, in which
 * a last row is the bias. There are few enough groups for those copies to be far smaller than the operands. */
int transposed(int64_t threads, int64_t rows, int64_t depth_stride, int64_t width_stride,
               const real *x, const real *y, real *matrix, real *bias) {
    const int64_t padded = pieces(WIDTH, PANEL) * PANEL, copy = (DEPTH + 1) * padded, strips = pieces(DEPTH, STRIP);
    const int64_t affordable = pieces(rows * (DEPTH + WIDTH), 16 * copy);
    const int64_t groups = least(least(pieces(rows, GROUP_ROWS), MAX_GROUPS), affordable);
    const int64_t group_rows = pieces(pieces(rows, groups), SUMMED) * SUMMED;
    const int64_t strip_columns = pieces(pieces(DEPTH, strips), TILE) * TILE;
    real *const copies = allocate(groups * copy);
    if (!copies) return 1;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(dynamic)
        for (int64_t task = 0; task < groups * strips; task++) {
            const int64_t group = task / strips, last_row = least((group + 1) * group_rows, rows);
            const int64_t left = task % strips * strip_columns, right = least(left + strip_columns, DEPTH);
            const int64_t steps = padded / PANEL * pieces(right - left, TILE), with_bias = right == DEPTH;
            real *const sums = copies + group * copy, panel[SUMMED * PANEL] __attribute__((aligned(64)));
            memset(sums + left * padded, 0, (right - left + with_bias) * padded * sizeof(real));
            for (int64_t block = group * group_rows; block < last_row; block += SUMMED) {
                const int64_t end = least(block + SUMMED, last_row), later = least(SUMMED, last_row - end);
                ahead_t next_x = ahead(x + end * DEPTH + left, later, right - left, DEPTH, steps);
                ahead_t next_y = ahead(y + end * WIDTH, later, WIDTH, WIDTH, steps);
                for (int64_t first = 0; first < WIDTH; first += PANEL) {
                    const int64_t columns = columns_from(first);
                    real *const bias_sum = bias && with_bias ? sums + DEPTH * padded + first : 0;
                    pack(panel, y + block * WIDTH + first, end - block, columns, bias_sum);
                    for (int64_t p = left; p < right; p += TILE) {
                        real *const into = sums + p * padded + first;
                        fetch(&next_x), fetch(&next_y);
                        multiply((tile_t){least(TILE, right - p), end - block, 1, DEPTH, padded, padded,
                                          x + block * DEPTH + p, panel, into, into}, columns);
                    }
                }
            }
        }
#pragma omp for nowait
        for (int64_t p = 0; p < DEPTH + (bias != 0); p++) {
            real *const sum = copies + p * padded;
            for (int64_t group = 1; group < groups; group++)
                for (int64_t c = 0; c < padded; c += LANES)
                    store(sum + c, load(sum + c) + load(sum + group * copy + c));
            if (p == DEPTH) memcpy(bias, sum, WIDTH * sizeof(real));
            else for (int64_t c = 0; c < WIDTH; c++) matrix[p * depth_stride + c * width_stride] = sum[c];
        }
    }
    free(copies);
    return 0;
}
