/* Products of a tall matrix, a row for each node or edge, with a small one of `depth` rows and `width` columns.
 * REAL_BITS and VECTOR_BYTES are defined first.
 *
 * A general GEMM copies both operands into tiles. Here the tall one is read once, where it lies, and fetched a block
 * ahead. If it is stored in 16 bits, each block is widened as it is reached.
 * The order of every sum follows from the shapes alone, so the number of threads changes no bit. */
#include "vector.h"
#include "dense.h"
#include "stored.h"
#include "threads.h"

/* A tile of the result stays in registers: 12 of AVX2's 16, or 24 of the 32 in AVX-512 and NEON. */
#if VECTOR_BYTES == 64 || __aarch64__
enum { VECTORS = 4 };
#else
enum { VECTORS = 2 };
#endif
enum { TILE = 6, PANEL = VECTORS * LANES, LINE = 64 / sizeof(real) };
enum { BLOCK = 8 * TILE, SUMMED = 96, STRIP = 22 * TILE, GROUP_ROWS = 512, MAX_GROUPS = 256 };

#define UNROLLED _Pragma("GCC unroll 6")

/* A bit for each lane of a mask. */
INLINE uint64_t lane_bits(vec mask) {
#if GCC_AVX2
    return X86(movmsk, 256)(mask);
#elif GCC_AVX512
    return X86(cmp, 512_mask)(mask, mask, 3 /* unordered, as all bits set are */, -1, 4);
#else
    uint64_t bits = 0;
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) bits |= ((uvec)mask)[i] & 1u << i;
    return bits;
#endif
}

INLINE int64_t pieces(int64_t count, int64_t size) { return (count + size - 1) / size; }
INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static real *allocate(int64_t count) { return aligned_alloc(64, pieces(count, LINE) * 64); }

/* Fewer than PANEL numbers, without a call. */
INLINE void copy(real *into, const real *from, int64_t count) {
    UNROLLED for (int size = PANEL / 2; size; size /= 2)
        if (count & size) memcpy(into, from, size * sizeof(real)), into += size, from += size;
}

/* Part of a matrix, to be prefetched a few lines at a time between tiles. Lengths are in bytes. */
typedef struct {
    const char *row;
    int64_t rows, columns, stride, lines, column;
} ahead_t;

INLINE ahead_t ahead(int64_t storage, const void *array, int64_t first, int64_t rows, int64_t columns, int64_t stride, int64_t steps) {
    const int64_t size = storage == REALS ? sizeof(real) : 2;
    if (columns == stride && rows > 0) columns *= rows, rows = 1;
    return (ahead_t){element(storage, array, first), rows, columns * size, stride * size, pieces(rows * pieces(columns * size, 64), steps), 0};
}

INLINE void fetch(ahead_t *next) {
    for (int64_t i = 0; i < next->lines && next->rows > 0; i++) {
        __builtin_prefetch(next->row + next->column, 0, 2);
        if ((next->column += 64) >= next->columns) next->column = 0, next->row += next->stride, next->rows--;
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

/* Any tile that is not whole. A last vector that is not whole either goes through spare memory. */
APART void multiply_part(const tile_t *part, int64_t columns) {
    real spare[TILE * PANEL];
    tile_t t = *part;
    if (columns % LANES) {
        /* Without a stride, the start is a panel's own last row, which is padded. */
        for (int64_t i = 0; t.start_row && i < t.rows; i++) {
            store(spare + i * PANEL + columns / LANES * LANES, splat(0));
            copy(spare + i * PANEL, t.start + i * t.start_row, columns);
        }
        if (t.start_row) t.start = spare, t.start_row = PANEL;
        t.result = spare, t.result_row = PANEL;
    }
    for (int64_t left = pieces(columns, LANES); left > 0; left -= 2) {
        if (left > 1) multiply_vectors(t, 2);
        else multiply_vectors(t, 1);
        t.panel += 2 * LANES, t.start += 2 * LANES, t.result += 2 * LANES;
    }
    for (int64_t i = 0; columns % LANES && i < t.rows; i++) copy(part->result + i * part->result_row, spare + i * PANEL, columns);
}

/* No address of `t` is taken, so that a whole tile's strides stay constants. */
INLINE void multiply(const tile_t t, int64_t columns) {
    if (t.rows == TILE && columns == PANEL)
        multiply_vectors((tile_t){TILE, t.depth, t.a_row, t.a_step, t.start_row, t.result_row, t.a, t.panel, t.start, t.result}, VECTORS);
    else
        multiply_part(&(tile_t){t.rows, t.depth, t.a_row, t.a_step, t.start_row, t.result_row, t.a, t.panel, t.start, t.result}, columns);
}

/* A panel is PANEL columns of the matrix, and then a row that its products start from. */
static void pack_panel(int64_t depth, int64_t columns, int64_t depth_stride, int64_t width_stride, const real *matrix, real *panel) {
    const int64_t blank = columns < PANEL ? 0 : depth;
    memset(panel + blank * PANEL, 0, (depth + 1 - blank) * PANEL * sizeof(real));
    int64_t p = 0;
    /* A layer's weights lie transposed. Read a line at a time, their rows cannot evict each other. */
    for (; depth_stride == 1 && p + LINE <= depth; p += LINE)
        for (int64_t c = 0; c < columns; c++)
#pragma GCC unroll 16
            for (int i = 0; i < LINE; i++) panel[(p + i) * PANEL + c] = matrix[c * width_stride + p + i];
    for (; p < depth; p++) {
        if (width_stride == 1 && columns == PANEL) memcpy(panel + p * PANEL, matrix + p * depth_stride, PANEL * sizeof(real));
        else for (int64_t c = 0; c < columns; c++) panel[p * PANEL + c] = matrix[p * depth_stride + c * width_stride];
    }
}

static void pack(int64_t depth, int64_t width, int64_t depth_stride, int64_t width_stride, const real *matrix, real *packed) {
    for (int64_t first = 0; first < width; first += PANEL)
        pack_panel(depth, least(PANEL, width - first), depth_stride, width_stride, matrix + first * width_stride,
                   packed + first * (depth + 1));
}

/* `next` has three parts to prefetch, or is null. */
APART void multiply_panel(int64_t rows, int64_t depth, int64_t columns, int64_t width, const real *x, const real *panel,
                          const real *addend, real *y, ahead_t *next) {
    for (int64_t row = 0; row < rows; row += TILE) {
        const real *const start = addend ? addend + row * width : panel + depth * PANEL;
        if (next) fetch(next), fetch(next + 1), fetch(next + 2);
        multiply((tile_t){least(TILE, rows - row), depth, depth, 1, addend ? width : 0, width, x + row * depth, panel,
                          start, y + row * width}, columns);
    }
}

static void multiply_block(int64_t rows, int64_t depth, int64_t width, const real *x, const real *packed,
                           const real *addend, real *y, ahead_t *next) {
    for (int64_t first = 0; first < width; first += PANEL)
        multiply_panel(rows, depth, least(PANEL, width - first), width, x, packed + first * (depth + 1),
                       addend ? addend + first : 0, y + first, next);
}

/* Features such as bags of words are mostly zeros, which are then skipped. A zero times an infinity still makes NaN. */
enum { LEAST_SPARSE_DEPTH = 128, SAMPLED_ROWS = 8, ZEROS_TO_ONE = 5, SPARSE_STRIP = 128 * TILE, PANELS_AT_ONCE = 8 / VECTORS };

/* The places of the numbers that are not zero, and how many they are. */
static int64_t find_numbers(const real *x, int64_t length, int32_t *places) {
    int64_t count = 0, p = 0;
    for (; p + 64 <= length; p += 64) {
        uint64_t bits = 0;
#pragma GCC unroll 32
        for (int i = 0; i < 64; i += LANES) bits |= lane_bits(v_ne(load(x + p + i), splat(0))) << i;
        for (; bits; bits &= bits - 1) places[count++] = p + __builtin_ctzll(bits);
    }
    for (; p < length; p++) places[count] = p, count += x[p] != 0;
    return count;
}

static int is_sparse(int64_t storage, const real *x, int64_t rows, int64_t depth) {
    if (storage != REALS || depth < LEAST_SPARSE_DEPTH || rows < BLOCK) return 0;
    int64_t count = 0;
    for (int64_t i = 0; i < SAMPLED_ROWS; i++)
#pragma omp simd reduction(+ : count)
        for (int64_t p = 0; p < depth; p++) count += x[rows * i / SAMPLED_ROWS * depth + p] != 0;
    return count * (ZEROS_TO_ONE + 1) <= SAMPLED_ROWS * depth;
}

INLINE int are_finite(const real *x, int64_t count) {
    real sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; i++) sum += x[i] * 0;
    return sum == 0;
}

/* It gives the very sums that `multiply_block` does. */
APART void multiply_sparse_row(int64_t depth, int64_t width, const real *x, const real *packed, const real *addend, real *y) {
    const int64_t apart = (depth + 1) * PANEL;
    int32_t places[SPARSE_STRIP + 1];
    int64_t count = -1;
    for (int64_t first = 0; first < width; first += PANELS_AT_ONCE * PANEL) {
        const real *panels[PANELS_AT_ONCE];
        real whole[PANELS_AT_ONCE * PANEL];
        vec sums[PANELS_AT_ONCE * VECTORS] = {0};
        UNROLLED for (int k = 0; k < PANELS_AT_ONCE; k++) panels[k] = packed + least(first / PANEL + k, pieces(width, PANEL) - 1) * apart;
        for (int64_t left = 0; left < depth; left += SPARSE_STRIP) {
            if (count < 0 || depth > SPARSE_STRIP) count = find_numbers(x + left, least(SPARSE_STRIP, depth - left), places);
            for (int64_t i = 0; i < count; i++) {
                const int64_t p = left + places[i];
#pragma GCC unroll 8
                for (int v = 0; v < PANELS_AT_ONCE * VECTORS; v++)
                    sums[v] = v_fma(splat(x[p]), load(panels[v / VECTORS] + p * PANEL + v % VECTORS * LANES), sums[v]);
            }
        }
#pragma GCC unroll 8
        for (int v = 0; v < PANELS_AT_ONCE * VECTORS; v++)
            store(whole + v * LANES, addend ? sums[v] : load(panels[v / VECTORS] + depth * PANEL + v % VECTORS * LANES) + sums[v]);
#pragma omp simd
        for (int64_t c = first; c < least(width, first + PANELS_AT_ONCE * PANEL); c++) y[c] = addend ? addend[c] + whole[c - first] : whole[c - first];
    }
}

/* Adds x' y to `sums`, for one row and at most SPARSE_STRIP of its columns. */
APART void add_sparse_row(int64_t strip, int64_t width, const real *x, const real *y, real *sums, int64_t sums_row, real *bias) {
    int32_t places[SPARSE_STRIP + 1];
    const int skips = are_finite(y, width);
    for (int64_t i = 0, count = skips ? find_numbers(x, strip, places) : strip; i < count + (bias != 0); i++) {
        const int64_t p = skips && i < count ? places[i] : i;
        real *const into = i < count ? sums + p * sums_row : bias;
        const real factor = i < count ? x[p] : 1;
#pragma omp simd
        for (int64_t c = 0; c < width; c++) into[c] += factor * y[c];
    }
}

JOB(multiply_blocks,
    int64_t storage, depth, width, rows, depth_stride, width_stride, has_zeros, packed_size, spare_size;
    const void *x, *addend; const real *matrix, *bias; void *y; real *packed; int *has_infinity;) {
    const int64_t panels = pieces(j.width, PANEL), steps = panels * BLOCK / TILE;
    real *const spare_x = j.packed + j.packed_size + team->worker * j.spare_size, *const spare_y = spare_x + BLOCK * j.depth;
    FOR_OWN(p, panels) {
        const int64_t first = p * PANEL;
        real *const panel = j.packed + first * (j.depth + 1);
        const int64_t columns = least(PANEL, j.width - first);
        pack_panel(j.depth, columns, j.depth_stride, j.width_stride, j.matrix + first * j.width_stride, panel);
        if (j.has_zeros && !are_finite(panel, j.depth * PANEL)) RAISE_FLAG(j.has_infinity);
        if (j.bias) memcpy(panel + j.depth * PANEL, j.bias + first, columns * sizeof(real));
    }
    barrier(team);
    const int skips = j.has_zeros && !*j.has_infinity;
    FOR_CLAIMED_RUNS(b, pieces(j.rows, BLOCK)) {
        const int64_t block = b * BLOCK, end = least(block + BLOCK, j.rows), later = least(BLOCK, j.rows - end);
        const int64_t count = end - block;
        for (int64_t row = block; skips && row < end; row++)
            multiply_sparse_row(j.depth, j.width, (const real *)j.x + row * j.depth, j.packed, j.addend ? (const real *)j.addend + row * j.width : 0, (real *)j.y + row * j.width);
        if (skips) continue;
        ahead_t next[] = {ahead(j.storage, j.x, end * j.depth, later, j.depth, j.depth, steps),
                          ahead(j.storage, j.y, end * j.width, later, j.width, j.width, steps),
                          ahead(j.storage, j.addend ? j.addend : j.y, end * j.width, j.addend ? later : 0, j.width, j.width, steps)};
        multiply_block(count, j.depth, j.width, widened(j.storage, j.x, block * j.depth, count * j.depth, spare_x), j.packed,
                       j.addend ? widened(j.storage, j.addend, block * j.width, count * j.width, spare_y) : 0,
                       room_for(j.storage, j.y, block * j.width, spare_y), next);
        put_back(j.storage, j.y, block * j.width, count * j.width, spare_y);
    }
}

/* For so few rows that the matrix is the larger operand. Each panel is used up while it is in the cache. */
JOB(multiply_panels,
    int64_t depth, width, rows, depth_stride, width_stride; const real *x, *addend, *matrix, *bias; real *y, *packed;) {
    real *const panel = j.packed + team->worker * (j.depth + 1) * PANEL;
    FOR_OWN(p, pieces(j.width, PANEL)) {
        const int64_t first = p * PANEL, columns = least(PANEL, j.width - first);
        pack_panel(j.depth, columns, j.depth_stride, j.width_stride, j.matrix + first * j.width_stride, panel);
        if (j.bias) memcpy(panel + j.depth * PANEL, j.bias + first, columns * sizeof(real));
        multiply_panel(j.rows, j.depth, columns, j.width, j.x, panel, j.addend ? j.addend + first : 0, j.y + first, 0);
    }
}

/* y = x matrix + bias, or + addend, which has a row for each of y's. At most one is given.
 * `storage` is that of x, addend and y. Returns nonzero if out of memory. */
int product(int64_t threads, int64_t storage, int64_t depth, int64_t width, int64_t rows, int64_t depth_stride,
            int64_t width_stride, const void *x, const real *matrix, const real *bias, const void *addend, void *y) {
    const int64_t has_few = rows <= BLOCK && storage == REALS, panels = has_few ? threads : pieces(width, PANEL);
    const int64_t packed_size = panels * (depth + 1) * PANEL, spare_size = storage == REALS ? 0 : BLOCK * (depth + width);
    real *const packed = allocate(packed_size + threads * spare_size);
    const int has_zeros = is_sparse(storage, x, rows, depth);
    int has_infinity = 0;
    if (!packed) return 1;
    if (has_few) SHARE(threads, multiply_panels, depth, width, rows, depth_stride, width_stride, x, addend, matrix, bias, y, packed);
    else SHARE(threads, multiply_blocks, storage, depth, width, rows, depth_stride, width_stride, has_zeros, packed_size, spare_size,
               x, addend, matrix, bias, y, packed, &has_infinity);
    free(packed);
    return 0;
}

/* Copies the rows of a panel together, padded with zeros, and adds them to `sum` if there is one. */
INLINE void gather_panel(real *panel, const real *from, int64_t rows, int64_t columns, int64_t width, real *sum) {
    if (columns < PANEL) memset(panel, 0, rows * PANEL * sizeof(real));
    vec sums[VECTORS] = {0};
    for (int64_t p = 0; p < rows; p++) {
        if (columns < PANEL) copy(panel + p * PANEL, from + p * width, columns);
        else UNROLLED for (int c = 0; c < PANEL; c += LANES) store(panel + p * PANEL + c, load(from + p * width + c));
    }
    if (!sum) return;
    for (int64_t p = 0; p < rows; p++)
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[v] += load(panel + p * PANEL + v * LANES);
    UNROLLED for (int v = 0; v < VECTORS; v++) store(sum + v * LANES, load(sum + v * LANES) + sums[v]);
}

/* Adds x' y to `sums`, for at most STRIP columns of x and SUMMED rows, and y's rows to `bias` if there is one.
 * Sums whose rows are longer than `width` are padded to whole panels. `next` has two parts, or is null. */
APART void add_block(int64_t rows, int64_t strip, int64_t depth, int64_t width, const real *x, const real *y,
                     real *sums, int64_t sums_row, real *bias, ahead_t *next) {
    real panel[SUMMED * PANEL] __attribute__((aligned(64))), tiles[STRIP * SUMMED];
    /* A tile's columns of x lie far apart, and at a power of two would evict each other. */
    for (int64_t row = 0; row < rows; row++) {
        int64_t p = 0;
        for (; p + TILE <= strip; p += TILE) memcpy(tiles + p * rows + row * TILE, x + row * depth + p, TILE * sizeof(real));
        for (int64_t i = 0; p < strip && i < TILE; i++) tiles[p * rows + row * TILE + i] = p + i < strip ? x[row * depth + p + i] : 0;
    }
    for (int64_t first = 0; first < width; first += PANEL) {
        const int64_t columns = least(PANEL, width - first);
        gather_panel(panel, y + first, rows, columns, width, bias ? bias + first : 0);
        for (int64_t p = 0; p < strip; p += TILE) {
            real *const into = sums + p * sums_row + first;
            if (next) fetch(next), fetch(next + 1);
            multiply((tile_t){least(TILE, strip - p), rows, 1, TILE, sums_row, sums_row, tiles + p * rows, panel, into, into},
                     sums_row > width ? pieces(columns, LANES) * LANES : columns);
        }
    }
}

JOB(add_groups,
    int64_t storage, depth, width, rows, depth_stride, width_stride, has_zeros, padded, size, spare_size;
    int64_t groups, group_rows, strips, strip_columns; const void *x, *y; real *matrix, *bias, *copies;) {
    real *const spare_y = j.copies + j.groups * j.size + team->worker * j.spare_size, *const spare_x = spare_y + SUMMED * j.width;
    FOR_CLAIMED(task, j.groups * j.strips) {
        const int64_t group = task / j.strips, last_row = least((group + 1) * j.group_rows, j.rows);
        const int64_t left = task % j.strips * j.strip_columns, right = least(left + j.strip_columns, j.depth);
        const int64_t steps = j.padded / PANEL * pieces(right - left, TILE), with_bias = right == j.depth;
        real *const sums = j.copies + group * j.size;
        memset(sums + left * j.padded, 0, (right - left + with_bias) * j.padded * sizeof(real));
        for (int64_t row = group * j.group_rows; j.has_zeros && row < last_row; row++)
            add_sparse_row(right - left, j.width, (const real *)j.x + row * j.depth + left, (const real *)j.y + row * j.width,
                           sums + left * j.padded, j.padded, j.bias && with_bias ? sums + j.depth * j.padded : 0);
        for (int64_t block = group * j.group_rows; !j.has_zeros && block < last_row; block += SUMMED) {
            const int64_t end = least(block + SUMMED, last_row), later = least(SUMMED, last_row - end);
            ahead_t next[] = {ahead(j.storage, j.x, end * j.depth + left, later, right - left, j.depth, steps),
                              ahead(j.storage, j.y, end * j.width, later, j.width, j.width, steps)};
            for (int64_t row = block; j.storage != REALS && row < end; row++)
                widened(j.storage, j.x, row * j.depth + left, right - left, spare_x + (row - block) * j.strip_columns);
            add_block(end - block, right - left, j.storage == REALS ? j.depth : j.strip_columns, j.width,
                      j.storage == REALS ? (const real *)j.x + block * j.depth + left : spare_x,
                      widened(j.storage, j.y, block * j.width, (end - block) * j.width, spare_y),
                      sums + left * j.padded, j.padded, j.bias && with_bias ? sums + j.depth * j.padded : 0, next);
        }
    }
    barrier(team);
    FOR_OWN(p, j.depth + (j.bias != 0)) {
        real *const sum = j.copies + p * j.padded;
        for (int64_t group = 1; group < j.groups; group++)
            for (int64_t c = 0; c < j.padded; c += LANES)
                store(sum + c, load(sum + c) + load(sum + group * j.size + c));
        if (p == j.depth) memcpy(j.bias, sum, j.width * sizeof(real));
        else for (int64_t c = 0; c < j.width; c++) j.matrix[p * j.depth_stride + c * j.width_stride] = sum[c];
    }
}

/* The gradients of `product`'s matrix and bias, from that of y. The bias may be null.
 *
 * A task takes a group of rows and a strip of x's columns. Its sums go to the group's own copy of the result, in which
 * a last row is the bias. There are few enough groups for those copies to be far smaller than the operands. */
int transposed(int64_t threads, int64_t storage, int64_t depth, int64_t width, int64_t rows, int64_t depth_stride,
               int64_t width_stride, const void *x, const void *y, real *matrix, real *bias) {
    const int has_zeros = is_sparse(storage, x, rows, depth);
    const int64_t padded = pieces(width, PANEL) * PANEL, size = (depth + 1) * padded, strips = pieces(depth, has_zeros ? SPARSE_STRIP : STRIP);
    const int64_t affordable = pieces(rows * (depth + width), 16 * size);
    const int64_t groups = least(least(pieces(rows, GROUP_ROWS), MAX_GROUPS), affordable);
    const int64_t group_rows = pieces(pieces(rows, groups), SUMMED) * SUMMED;
    const int64_t strip_columns = pieces(pieces(depth, strips), TILE) * TILE;
    const int64_t spare_size = storage == REALS ? 0 : SUMMED * (strip_columns + width);
    real *const copies = allocate(groups * size + threads * spare_size);
    if (!copies) return 1;
    SHARE(threads, add_groups, storage, depth, width, rows, depth_stride, width_stride, has_zeros, padded, size, spare_size,
          groups, group_rows, strips, strip_columns, x, y, matrix, bias, copies);
    free(copies);
    return 0;
}

static void multiply_rows(int64_t rows, int64_t depth, int64_t width, const real *x, const real *packed, real *y) {
    multiply_block(rows, depth, width, x, packed, 0, y, 0);
}

static void add_outer(int64_t rows, int64_t depth, int64_t width, const real *x, const real *y, real *total) {
    const int64_t step = pieces(rows, pieces(rows, SUMMED));
    for (int64_t row = 0; row < rows; row += step)
        for (int64_t p = 0; p < depth; p += STRIP)
            add_block(least(step, rows - row), least(STRIP, depth - p), depth, width, x + row * depth + p, y + row * width,
                      total + p * width, width, 0, 0);
}

const dense_t routines = {pack, multiply_rows, add_outer};
