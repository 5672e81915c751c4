/* Sums of rows of codes over edges, which stay packed for as long as they fit.
 *
 * Three rows are added as they are where slots have room for that. The even and the odd slots of such a term are added
 * apart, in twice the space. Before those could overflow, they are moved to 16-bit sums. */
typedef struct {
    const uint32_t *x;
    int64_t words;
} rows_t;

typedef void adder_t(const rows_t *rows, int64_t first_word, const int32_t *neighbours, int64_t count, uint32_t *sums);

/* Covers `vectors` vectors of `bytes` in each row. The sums must fit 16 bits. */
#define DEFINE_ADDER(bytes)                                                                                             \
    INLINE void add_##bytes(int slot, int together, int vectors, const rows_t *rows, int64_t first_word,                \
                            const int32_t *neighbours, int64_t count, uint32_t *sums) {                                 \
        typedef VECTOR_OF(uint16_t, bytes) narrow;                                                                      \
        typedef VECTOR_OF(uint32_t, bytes) wide;                                                                        \
        const uint32_t *const x = rows->x + first_word;                                                                 \
        const int64_t words = rows->words, run = together * ((1 << slot) + 1);                                          \
        const int slots = 16 / slot;                                                                                    \
        const uint16_t lowest = (1 << 2 * slot) - 1, mask = slot == 8 ? 0xffff : 0xffff / ((1 << slot) + 1);            \
        narrow totals[8];                                                                                               \
        UNROLL_ALL for (int i = 0; i < 8; i++) totals[i] = (narrow){0};                                                 \
        for (int64_t j = 0; j < count;) {                                                                               \
            narrow both[4], odd[4];                                                                                     \
            UNROLL_ALL for (int v = 0; v < vectors; v++) both[v] = odd[v] = (narrow){0};                                \
            const int64_t stop = LESSER(j + run, count);                                                                \
            for (; j + together <= stop; j += together) ADD_TERM(bytes, together)                                       \
            for (; together > 1 && j < stop; j++) ADD_TERM(bytes, 1)                                                    \
            UNROLL_ALL for (int v = 0; v < vectors; v++) {                                                              \
                const narrow even = both[v] - (odd[v] << slot);                                                         \
                UNROLL_ALL for (int k = 0; k < slots; k++)                                                              \
                    totals[v * slots + k] += (k % 2 ? odd[v] : even) >> k / 2 * 2 * slot & lowest;                      \
            }                                                                                                           \
        }                                                                                                               \
        UNROLL_ALL for (int i = 0; i < vectors * slots; i++) {                                                          \
            uint32_t *const place = sums + i % slots * words + first_word + i / slots * (bytes / 4);                    \
            *(wide *)place = (wide)totals[i] & 0xffff, *(wide *)(place + slots * words) = (wide)totals[i] >> 16;        \
        }                                                                                                               \
    }

/* The even slots' sum is what is left of the whole words' sum, which may wrap, once the odd ones' is taken away. */
#define ADD_TERM(bytes, number)                                                                                         \
    {                                                                                                                   \
        narrow term[4];                                                                                                 \
        UNROLL_ALL for (int n = 0; n < number; n++) {                                                                   \
            const narrow *const row = (const narrow *)(x + neighbours[j + n] * words);                                  \
            const char *const upcoming = (const char *)(x + neighbours[j + n + LOOKAHEAD] * words);                     \
            UNROLL_ALL for (int at = 0; at < vectors * bytes; at += 64) __builtin_prefetch(upcoming + at);              \
            UNROLL_ALL for (int v = 0; v < vectors; v++) term[v] = n ? term[v] + row[v] : row[v];                       \
        }                                                                                                               \
        UNROLL_ALL for (int v = 0; v < vectors; v++) both[v] += term[v], odd[v] += term[v] >> slot & mask;              \
    }

#define ADDER(slot, together, vectors, bytes)                                                                           \
    APART void add_##slot##_##together##_##vectors##_##bytes(const rows_t *rows, int64_t first_word,                    \
                                                             const int32_t *neighbours, int64_t count, uint32_t *sums) { \
        add_##bytes(slot, together, vectors, rows, first_word, neighbours, count, sums);                                \
    }
#define ENTRY(slot, together, vectors, bytes) {slot, together, vectors * bytes / 4, add_##slot##_##together##_##vectors##_##bytes},

/* For each slot, from the widest piece down. Eight vectors of totals leave enough registers. */
#define ONE_VECTOR(f, bytes) f(8, 1, 1, bytes) f(4, 1, 1, bytes) f(2, 3, 1, bytes) f(2, 1, 1, bytes)
#define SEVERAL(f, bytes) f(8, 1, 4, bytes) f(8, 1, 2, bytes) f(4, 1, 2, bytes)
DEFINE_ADDER(16)
#if VECTOR_BYTES == 64
DEFINE_ADDER(32)
DEFINE_ADDER(64)
#define EACH_ADDER(f) SEVERAL(f, 64) ONE_VECTOR(f, 64) ONE_VECTOR(f, 32) ONE_VECTOR(f, 16)
#elif VECTOR_BYTES == 32
DEFINE_ADDER(32)
#define EACH_ADDER(f) SEVERAL(f, 32) ONE_VECTOR(f, 32) ONE_VECTOR(f, 16)
#else
#define EACH_ADDER(f) SEVERAL(f, 16) ONE_VECTOR(f, 16)
#endif
EACH_ADDER(ADDER)

static const struct {
    int64_t slot, together, words;
    adder_t *add;
} adders[] = {EACH_ADDER(ENTRY)};

/* The last piece may overlap the one before. */
INLINE void add_rows(int chosen, const rows_t *rows, const int32_t *neighbours, int64_t count, uint32_t *sums) {
    const int64_t piece = adders[chosen].words;
    for (int64_t at = 0; at < rows->words; at += piece) adders[chosen].add(rows, LESSER(at, rows->words - piece), neighbours, count, sums);
}

/* Takes the rows that have a level other than 0 out of `sums`, and leaves their weighted total in `totals`. Returns the
 * weighted number of all rows. `spare` has room for two rows of sums. */
APART float weigh_levels(const worker_t *w, int chosen, const rows_t *rows, const int32_t *neighbours, int64_t count,
                         uint32_t present, uint32_t *sums, float *totals, uint32_t *spare) {
    enum { RUN = 256 };
    const int64_t padded = w->padded;
    uint32_t *const own = spare + padded;
    int32_t picked[RUN + LOOKAHEAD];
    int64_t left = count;
    float weighted = 0;
    memset(totals, 0, 4 * padded);
    for (present &= ~1u; present;) {
        const int low_bits = 31 - __builtin_clz(present), level = (low_bits ^ LEVELS / 2) - LEVELS / 2;
        const int64_t before = left;
        present ^= 1 << low_bits;
        memset(own, 0, 4 * padded);
        for (int64_t j = 0; j < count;) {
            int64_t found = 0;
            for (; j < count && found < RUN; j++) picked[found] = neighbours[j], found += w->e.levels[neighbours[j]] == level;
            memset(picked + found, 0, 4 * LOOKAHEAD);
            add_rows(chosen, rows, picked, found, spare), left -= found;
            for (int64_t i = 0; i < padded; i += LANES) *(u32v *)(own + i) += *(u32v *)(spare + i);
        }
        const float weight = power_of_8(level);
        for (int64_t i = 0; i < padded; i += LANES) {
            store(totals + i, load(totals + i) + __builtin_convertvector((ivec) * (u32v *)(own + i), vec) * weight);
            *(u32v *)(sums + i) -= *(u32v *)(own + i);
        }
        weighted += (float)(before - left) * weight;
    }
    return weighted + (float)left;
}

/* The input has the output's width and bits, and so its layout. */
JOB(aggregate_blocks, const epilogue_t *e; const uint32_t *x; const int32_t *offsets, *neighbours; int *failed;) {
    const epilogue_t *const e = j.e;
    const int32_t *const offsets = j.offsets, *const neighbours = j.neighbours;
    enum { BLOCK = 32 };
    const rows_t rows = {j.x, e->words};
    const int64_t stride = padded_width(e), most = 65535 / e->top;
    int chosen = 0;
    while (adders[chosen].slot != e->slot || adders[chosen].together * e->top >> e->slot || adders[chosen].words > e->words) chosen++;
    FOR_BLOCKS(BLOCK, 4 * (BLOCK + 3) * stride, {
        uint32_t *const all = w->spare, *const more = all + BLOCK * stride;
        float *const totals = (float *)more + 2 * stride;
        for (int64_t row = first; row < end; row++) {
            uint32_t *const sums = all + (row - first) * stride;
            const int64_t start = offsets[row], stop = offsets[row + 1];
            add_rows(chosen, &rows, neighbours + start, LESSER(most, stop - start), sums);
            for (int64_t j = start + most; j < stop; j += most) {
                add_rows(chosen, &rows, neighbours + j, LESSER(most, stop - j), more);
                for (int64_t i = 0; i < stride; i += LANES) *(u32v *)(sums + i) += *(u32v *)(more + i);
            }
        }
        for (int64_t row = first; row < end; row++) {
            uint32_t *const sums = all + (row - first) * stride, present = 0;
            const int64_t start = offsets[row], count = offsets[row + 1] - start;
            for (int64_t j = 0; e->levels && j < count; j++) present |= 1 << (e->levels[neighbours[start + j]] & (LEVELS - 1));
            if (present <= 1) finish_row(w, row, sums, 0, 0, count);
            else finish_row(w, row, sums, 0, totals, weigh_levels(w, chosen, &rows, neighbours + start, count, present, sums, totals, more));
        }
    });
}

int aggregate(const epilogue_t *e, const uint32_t *x, const int32_t *offsets, const int32_t *neighbours) {
    RETURN_FROM_JOB(aggregate_blocks, x, offsets, neighbours);
}
