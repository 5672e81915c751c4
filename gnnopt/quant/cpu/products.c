/* Codes times weights, by whichever of methods.c's methods costs least on this processor for their bits and shape.
 *
 * Both sides' rows are spread from their slots to the method's units in the same way, so their orders agree. A step is one
 * word of a spread row. Weights are kept in panels of columns, step by step.
 *
 * Counts of words and ReLU's results are largely zeros. Where enough of a block's steps are zero, each row takes only its
 * other steps, through four panels at once. */
enum { TILE_ROWS = 6, BLOCK_ROWS = 8 * TILE_ROWS, AMX_ROWS = 32, SPARSE_PANELS = 4 };

/* The host fills the first line, with a bit in `allowed` for each method. */
typedef struct {
    int64_t bits, words, slot, width, allowed;
    int64_t method, bytes, steps, panel, run, lowered;
} plan_t;

void plan_product(plan_t *p) {
    static int64_t available;
    if (!available) available = available_methods();
    const int64_t top = (1 << p->bits) - 1, methods = (available & p->allowed) | 1 << SHORTS;
    /* Of a step for one column, as measured. */
    const double costs[] = {[SHORTS] = 2, [BYTES] = 2.1, [LOOKUP] = 2.3, [DOT] = 1, [TILES] = 0.2};
    double least = INF;
    for (int method = SHORTS; method <= TILES; method++) {
        if (!(methods >> method & 1) || (method == BYTES && p->bits > 6) || (method == LOOKUP && p->slot > 2)) continue;
        const int64_t unit = method == SHORTS ? 16 : 8;
        const int64_t used = p->words * (method == LOOKUP ? p->bits : unit / p->slot), steps = method == TILES ? ROUND_UP(used, 16) : used;
        const int64_t panel = (method == LOOKUP ? 8 : 2) * LANES, columns = ROUND_UP(p->width, panel);
        if (costs[method] * steps * columns >= least) continue;
        least = costs[method] * steps * columns;
        p->method = method, p->steps = steps, p->panel = panel, p->bytes = 4 * steps * columns;
    }
    /* So many steps fit a method's 16-bit sums, or else keep a panel in the first cache. */
    p->run = p->method == BYTES ? LESSER(65535 / (2 * top * top), 256) : 256;
#if __x86_64__
    /* VNNI takes one side as signed. */
    p->lowered = p->method == DOT && p->bits == 8 ? 128 : 0;
#endif
}

/* A look-up's unit is a number below 16, and is shifted left by `raise`. */
APART void spread_row(const plan_t *p, const uint32_t *row, uint32_t *out, int raise) {
    const int64_t words = p->words;
    if (p->method == LOOKUP && p->bits == 1) {
        IN_PIECES(words, {
            const piece x = *(const piece *)(row + j);
            *(piece *)(out + j) = ((x | x >> 3) & 0x0f0f0f0f) << raise;
        });
        return;
    }
    const int size = p->method == LOOKUP ? 4 : p->slot, unit = p->method == SHORTS ? 16 : 8;
    const uint32_t mask = ((1 << size) - 1) * (unit == 16 ? 0x00010001u : 0x01010101u);
    for (int shift = 0; shift < unit; shift += size, out += words)
        IN_PIECES(words, { *(piece *)(out + j) = (*(const piece *)(row + j) >> shift & mask) << raise; });
}

/* `panels` is zero, and `line` has room for the steps. */
void arrange_weights(const plan_t *p, const uint32_t *weights, uint32_t *line, uint32_t *panels) {
    for (int64_t column = 0; column < p->width; column++) {
        const int64_t place = column % p->panel;
        uint32_t *const panel = panels + (column - place) * p->steps;
        spread_row(p, weights + column * p->words, line, 0);
        if (p->method != LOOKUP) {
            for (int64_t k = 0; k < p->steps; k++) panel[k * p->panel + place] = line[k] ^ p->lowered * 0x01010101;
            continue;
        }
        /* Byte b of each word of a vector makes the bth vector of its columns. */
        const int64_t byte = place / VECTOR_BYTES * VECTOR_BYTES + place % LANES * 4 + place / LANES % 4;
        for (int64_t k = 0; k < 4 * p->steps; k++) ((uint8_t *)panel)[k * p->panel + byte] = ((uint8_t *)line)[k];
    }
}

#define EACH_LINE UNROLL_ALL for (int r = 0; r < lines; r++)
#define EACH_SUM EACH_LINE UNROLL_ALL for (int v = 0; v < 2; v++)

/* Its lines are six rows by one panel, for `count` steps. If it is sparse they are one row by four panels, for the `count`
 * steps whose bits are set in `kept`. `stride` leads from line to line on the side that differs. Here a look-up's steps are bytes. */
typedef struct {
    const uint32_t *a;
    const u32v *panel;
    uint32_t *out;
    int64_t stride, out_stride, count, is_first;
    const uint8_t *tables;
    uint64_t kept;
} tile_t;

INLINE u32v factor_at(int method, const tile_t *t, int64_t row, int64_t k) {
    const uint32_t *const a = t->a + row * t->stride;
    return method == LOOKUP ? table_at(t->tables + ((const uint8_t *)a)[k]) : a[k] + (u32v){0};
}

INLINE void add_line(int method, int in_memory, u32v *sums, u32v a, const u32v *b) {
    sums[0] = add_products(method, in_memory, sums[0], a, b), sums[1] = add_products(method, in_memory, sums[1], a, b + 1);
}

INLINE void add_step(int method, int lines, tile_t *t, u32v sums[][2], int64_t k) {
    if (lines == SPARSE_PANELS) {
        k = __builtin_ctzll(t->kept), t->kept &= t->kept - 1;
        const u32v a = factor_at(method, t, 0, k);
        int64_t offset = 2 * VECTOR_BYTES * k;
        __asm__("" : "+r"(offset)); /* Or gcc works out each panel's address anew. */
        EACH_LINE add_line(method, 1, sums[r], a, (const u32v *)((const char *)(t->panel + r * t->stride) + offset));
    } else {
        const u32v b[] = {t->panel[2 * k], t->panel[2 * k + 1]};
        EACH_LINE add_line(method, 0, sums[r], factor_at(method, t, r, k), b);
    }
}

INLINE void add_to(const tile_t *t, int line, int vector, u32v sums) {
    u32v *const out = (u32v *)(t->out + line * t->out_stride) + vector;
    *out = t->is_first ? sums : *out + sums;
}

INLINE void multiply_tile(int method, int lines, tile_t t) {
    u32v sums[TILE_ROWS][2];
    EACH_SUM sums[r][v] = (u32v){0};
    if (t.count < 1) __builtin_unreachable();
    for (int64_t k = 0; k < t.count; k++) add_step(method, lines, &t, sums, k);
    EACH_SUM add_to(&t, r, v, method == BYTES ? (sums[r][v] & 0xffff) + (sums[r][v] >> 16) : sums[r][v]);
}

/* A unit of the row picks a table, in which each column's unit picks an entry. `run` entries add up within a byte. */
INLINE void look_up(int method, int lines, tile_t t) {
    const int64_t run = 255 / t.tables[255];
    u16v both[TILE_ROWS][2], odd[TILE_ROWS][2];
    EACH_SUM both[r][v] = odd[r][v] = (u16v){0};
    for (int64_t k = 0; k < t.count;) {
        u32v sums[TILE_ROWS][2];
        EACH_SUM sums[r][v] = (u32v){0};
        for (const int64_t stop = LESSER(k + run, t.count); k < stop; k++) add_step(method, lines, &t, sums, k);
        EACH_SUM both[r][v] += (u16v)sums[r][v], odd[r][v] += (u16v)sums[r][v] >> 8;
        /* These belong in memory: the registers are needed above. */
        __asm__("" : "+m"(both), "+m"(odd));
    }
    for (int r = 0; r < lines; r++)
        for (int v = 0; v < 2; v++) {
            const u32v evens = (u32v)(both[r][v] - (odd[r][v] << 8)), odds = (u32v)odd[r][v];
            add_to(&t, r, 4 * v, evens & 0xffff), add_to(&t, r, 4 * v + 1, odds & 0xffff);
            add_to(&t, r, 4 * v + 2, evens >> 16), add_to(&t, r, 4 * v + 3, odds >> 16);
        }
}

#define EACH_METHOD(f) f(SHORTS, multiply_tile) f(BYTES, multiply_tile) f(LOOKUP, look_up) f(DOT, multiply_tile)
#define DEFINE_TILES(method, body)                                              \
    APART void dense_##method(const tile_t *t) { body(method, TILE_ROWS, *t); } \
    APART void sparse_##method(const tile_t *t) { body(method, SPARSE_PANELS, *t); }
#define NAME_TILES(method, body) [method] = {dense_##method, sparse_##method},
EACH_METHOD(DEFINE_TILES)
static const struct {
    void (*dense)(const tile_t *), (*sparse)(const tile_t *);
} tiles_of[] = {EACH_METHOD(NAME_TILES)};

#if HAS_TILES
#define TILE_LOAD(n, p, stride) __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #n : : "r"(p), "r"((int64_t)(stride)) : "memory")
#define TILE_STORE(n, p, stride) __asm__ volatile("tilestored %%tmm" #n ", (%0,%1,1)" : : "r"(p), "r"((int64_t)(stride)) : "memory")
#define TILE_PRODUCT(sums, a, b) __asm__ volatile("tdpbuud %%tmm" #b ", %%tmm" #a ", %%tmm" #sums : :)

/* 32 rows by all panels, each in four tiles of sums. */
APART void multiply_by_amx(const plan_t *p, const uint32_t *a, const uint32_t *panels, uint32_t *out, int64_t columns) {
    static const struct {
        uint8_t palette[16];
        uint16_t bytes[16];
        uint8_t rows[16];
    } shapes = {{1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    const int64_t steps = p->steps;
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
    for (int64_t column = 0; column < columns; column += 32, out += 32) {
        __asm__ volatile("tilezero %%tmm0; tilezero %%tmm1; tilezero %%tmm2; tilezero %%tmm3" : :);
        for (int64_t k = 0; k < steps; k += 16, panels += 16 * 32) {
            TILE_LOAD(4, a + k, 4 * steps); TILE_LOAD(6, panels, 128); TILE_PRODUCT(0, 4, 6);
            TILE_LOAD(7, panels + 16, 128); TILE_PRODUCT(1, 4, 7);
            TILE_LOAD(5, a + 16 * steps + k, 4 * steps); TILE_PRODUCT(2, 5, 6); TILE_PRODUCT(3, 5, 7);
        }
        TILE_STORE(0, out, 4 * columns); TILE_STORE(1, out + 16, 4 * columns);
        TILE_STORE(2, out + 16 * columns, 4 * columns); TILE_STORE(3, out + 16 * columns + 16, 4 * columns);
    }
    __asm__ volatile("tilerelease" : :);
}
#endif

/* A block of spread rows, and the room for its sums. */
typedef struct {
    const uint32_t *a, *panels;
    const uint8_t *tables;
    uint32_t *out;
    int64_t rows, columns;
} block_t;

INLINE int64_t steps_per_word(const plan_t *p) { return p->method == LOOKUP ? 4 : 1; }

/* The steps of so many words fit a mask, and keep four panels in the first cache. */
INLINE int64_t sparse_run(const plan_t *p) {
    return LESSER(LESSER(64, (24 << 10) / (2 * SPARSE_PANELS * VECTOR_BYTES)) / steps_per_word(p), p->run / 4 * 4);
}

INLINE uint64_t kept_steps(const plan_t *p, const block_t *b, int64_t row, int64_t k, int64_t run) {
    const uint32_t *const a = b->a + row * p->steps + k;
    const int64_t words = LESSER(run, p->steps - k);
    return p->method == LOOKUP ? nonzero_steps(1, a, words) : nonzero_steps(0, a, words);
}

/* How many leading columns are cheaper to take sparsely, judging by a few rows. */
APART int64_t sparse_columns(const plan_t *p, const block_t *b) {
    const int64_t groups = b->columns / (SPARSE_PANELS * p->panel), run = sparse_run(p);
    int64_t dense = 0, kept = 0, runs = 0;
    for (int64_t r = 0; groups && r < b->rows; r += 12, dense += p->steps * steps_per_word(p))
        for (int64_t k = 0; k < p->steps; k += run, runs++) kept += __builtin_popcountll(kept_steps(p, b, r, k, run));
    /* In dense steps, as measured. A dot product waits for its weights, which no other row shares. */
    return (p->method == DOT ? 1.5 : 1.15) * kept + 5 * runs < dense ? groups * SPARSE_PANELS * p->panel : 0;
}

APART void multiply_sparsely(const plan_t *p, const block_t *b, int64_t columns) {
    const int64_t run = sparse_run(p);
    uint64_t kept[BLOCK_ROWS];
    for (int64_t k = 0; k < p->steps; k += run) {
        /* A first tile must run, since it clears the sums. */
        for (int64_t r = 0; r < b->rows; r++) kept[r] = kept_steps(p, b, r, k, run) ?: !k;
        for (int64_t column = 0; column < columns; column += SPARSE_PANELS * p->panel)
            for (int64_t r = 0; r < b->rows; r++)
                if (kept[r]) tiles_of[p->method].sparse(&(tile_t){
                    b->a + r * p->steps + k, (const u32v *)(b->panels + column * p->steps + k * p->panel),
                    b->out + r * b->columns + column, 2 * steps_per_word(p) * p->steps, p->panel, __builtin_popcountll(kept[r]), !k,
                    b->tables, kept[r]});
    }
}

static void multiply_block(const plan_t *p, const block_t *b) {
#if HAS_TILES
    if (p->method == TILES) return multiply_by_amx(p, b->a, b->panels, b->out, b->columns);
#endif
    const int64_t done = sparse_columns(p, b);
    if (done) multiply_sparsely(p, b, done);
    for (int64_t column = done; column < b->columns; column += p->panel)
        for (int64_t k = 0; k < p->steps; k += p->run)
            for (int64_t r = 0; r < b->rows; r += TILE_ROWS)
                tiles_of[p->method].dense(&(tile_t){
                    b->a + r * p->steps + k, (const u32v *)(b->panels + column * p->steps + k * p->panel),
                    b->out + r * b->columns + column, p->steps, b->columns, steps_per_word(p) * LESSER(p->run, p->steps - k), !k,
                    b->tables});
}

JOB(linear_blocks, const epilogue_t *e; const plan_t *p; const uint32_t *x, *panels; int *failed;) {
    const epilogue_t *const e = j.e;
    const plan_t *const p = j.p;
    const uint32_t *const x = j.x, *const panels = j.panels;
    const int64_t block = p->method == TILES ? AMX_ROWS : BLOCK_ROWS, columns = ROUND_UP(p->width, p->panel);
    _Alignas(64) uint8_t tables[256];
    for (int i = 0; i < 256; i++) {
        const int a = i / 16, b = i % 16;
        tables[i] = p->bits == 1 ? __builtin_popcount(a & b) : a % 4 * (b % 4) + a / 4 * (b / 4);
    }
    FOR_BLOCKS(block, 4 * block * (columns + p->steps), {
        uint32_t *const sums = w->spare, *const a = sums + block * columns;
        for (int64_t row = first; row < end; row++)
            spread_row(p, x + row * p->words, a + (row - first) * p->steps, p->method == LOOKUP ? 4 : 0);
        multiply_block(p, &(block_t){a, panels, tables, sums, end - first, columns});
        for (int64_t row = first; row < end; row++) {
            const float count = e->of_rows[2 * e->rows + row];
            finish_row(w, row, sums + (row - first) * columns, p->lowered ? p->lowered * (uint32_t)count : 0, 0, count);
        }
    });
}

int linear(const epilogue_t *e, const plan_t *p, const uint32_t *x, const uint32_t *panels) {
    RETURN_FROM_JOB(linear_blocks, p, x, panels);
}

JOB(multiply_planes, int64_t words, a_bits, rows, b_bits, columns; const uint64_t *a, *b; int64_t *out;) {
    FOR_OWN(place, j.rows * j.columns) {
        const int64_t r = place / j.columns, c = place % j.columns;
        int64_t total = 0;
        for (int i = 0; i < j.a_bits; i++)
            for (int k = 0; k < j.b_bits; k++) {
                const uint64_t *left = j.a + (i * j.rows + r) * j.words, *right = j.b + (k * j.columns + c) * j.words;
                int64_t count = 0;
                for (int64_t w = 0; w < j.words; w++) count += __builtin_popcountll(left[w] & right[w]);
                total += count << (i + k);
            }
        j.out[place] = total;
    }
}

/* Planes of 64-bit words. */
int bit_product(int64_t threads, int64_t words, const uint64_t *a, int64_t a_bits, int64_t rows, const uint64_t *b,
                int64_t b_bits, int64_t columns, int64_t *out) {
    SHARE(threads, multiply_planes, words, a_bits, rows, b_bits, columns, a, b, out);
    return 0;
}
