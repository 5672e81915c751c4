/* Steps on graphs: their formats, and launches of generated kernels. An end is a checked vector of int32. */

typedef void group_t(int64_t edges, int64_t rows, const int32_t *own, const int32_t *others, int32_t *offsets,
                     int32_t *neighbours, int32_t *edge_ids);
typedef void divide_t(int64_t rows, int64_t cost, const int32_t *offsets, int32_t *counts, int32_t *ranges, int32_t *hubs, int32_t *chunks);

/* The start of a block, whose rest holds the lists. The second division is for kernels that take products. */
typedef struct {
    int64_t rows, edges;
    int32_t *offsets, *neighbours, *edge_ids;
    struct {
        int32_t counts[3], *tables[3];
    } divisions[2];
} format_t;

/* From ids and their number of rows. */
STEP(end) {
    const int64_t rows = integer_in(OPERAND(1)), edges = OPERAND(0)->size[0];
    if (rows < 0 || rows > MAX_COUNT || edges > MAX_COUNT) FAIL(BAD_SIZE, "a graph has at most %d nodes and as many edges", MAX_COUNT);
    const int64_t *const ids = ids_in(m, OPERAND(0), rows);
    int32_t *const y = vector(m, RESULT(0), INT32, edges);
#pragma omp simd
    for (int64_t i = 0; i < edges; i++) y[i] = ids[i];
}

/* Operands: one end, the other, the first's rows, and the address at which the graph keeps this format, or zero.
 * Attributes: `group` and `divide` of edges.c, whose sizes are those in edges.py. */
STEP(format) {
    const int64_t edges = OPERAND(0)->size[0], rows = integer_in(OPERAND(2)), cost = edges + ROW_COST * rows, hubs = edges / CHUNK_EDGES;
    block_t **const kept = (block_t **)integer_in(OPERAND(3)), *found = kept ? __atomic_load_n(kept, __ATOMIC_ACQUIRE) : 0;
    if (found) return (void)share(RESULT(0), &(tensor_t){found, data_of(found), INT32, 0, {0}, {0}});
    EXPECT_SIZE(OPERAND(1)->size[0], edges);
    const int64_t costs[] = {RANGE_COST, cost / HEAVY_TASKS > LEAST_HEAVY_COST ? cost / HEAVY_TASKS : LEAST_HEAVY_COST};
    const int64_t ranges = cost / least(costs[0], costs[1]) + hubs + 1, list = edges + LOOKAHEAD;
    format_t *const y = vector(m, RESULT(0), INT32, sizeof *y / 4 + rows + 2 + 2 * list + 2 * (2 * ranges + 11 * hubs));
    y->rows = rows, y->edges = edges;
    y->offsets = (int32_t *)(y + 1), y->neighbours = y->offsets + rows + 2, y->edge_ids = y->neighbours + list;
    memset(y->neighbours + edges, 0, 4 * LOOKAHEAD), memset(y->edge_ids + edges, 0, 4 * LOOKAHEAD);
    ((group_t *)SYMBOL(0))(edges, rows, (const int32_t *)OPERAND(0)->data, (const int32_t *)OPERAND(1)->data, y->offsets, y->neighbours, y->edge_ids);
    for (int i = 0; i < 2; i++) {
        int32_t **const tables = y->divisions[i].tables;
        tables[0] = y->edge_ids + list + i * (2 * ranges + 11 * hubs), tables[1] = tables[0] + 2 * ranges, tables[2] = tables[1] + 3 * hubs;
        ((divide_t *)SYMBOL(1))(rows, costs[i], y->offsets, y->divisions[i].counts, tables[0], tables[1], tables[2]);
    }
    block_t *const block = RESULT(0)->block;
    block->holders += kept != 0;
    if (kept && !__atomic_compare_exchange_n(kept, &found, block, 0, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) block->holders--;
}

STEP(degree) {
    const format_t *const format = (const format_t *)OPERAND(0)->data;
    int64_t *const y = vector(m, RESULT(0), INT64, format->rows);
#pragma omp simd
    for (int64_t r = 0; r < format->rows; r++) y[r] = format->offsets[r + 1] - format->offsets[r];
}

/* An end in the order of a format. See `Structure.listed`. */
STEP(listed) {
    const format_t *const format = (const format_t *)OPERAND(0)->data;
    EXPECT_SIZE(OPERAND(1)->size[0], format->edges);
    int32_t *const y = vector(m, RESULT(0), INT32, format->edges + LOOKAHEAD);
    for (int64_t j = 0; j < format->edges; j++) y[j] = ((const int32_t *)OPERAND(1)->data)[format->edge_ids[j]];
    memset(y + format->edges, 0, 4 * LOOKAHEAD);
    RESULT(0)->size[0] = format->edges;
}

/* Each row of degree zero becomes a copy of one that has edges, or zeros if the attribute is set. */
STEP(touched) {
    const int64_t rows = OPERAND(1)->size[0], *const degrees = (const int64_t *)OPERAND(1)->data;
    int64_t first = 0, bare = 0;
    EXPECT_SIZE(OPERAND(0)->size[0], rows);
    while (first < rows - 1 && !degrees[first]) first++;
    while (bare < rows && degrees[bare]) bare++;
    if (bare == rows) return (void)share(RESULT(0), OPERAND(0));
    const tensor_t *const y = writable(m);
    const int64_t bytes = span(y, 1, y->rank) * item_bytes[y->type];
    for (int64_t r = bare; r < rows; r++)
        if (!degrees[r]) ATTRIBUTE(0) ? memset(y->data + r * bytes, 0, bytes) : memmove(y->data + r * bytes, y->data + first * bytes, bytes);
}

/* Operands: the kernel's rows; its format, or anything; the graph's counts; and the buffers that it reads.
 * Attributes: `run` of driver.c, the kernel, the routines of dense.c or -1, whether it has a format, and the number of
 * counts. Then for each buffer: its type, the operand that counts its rows or -1, and the rank and sizes of one row. */
STEP(launch) {
    const int64_t first_read = 2 + ATTRIBUTE(4), reads = m->num_operands - first_read, is_heavy = ATTRIBUTE(2) >= 0;
    int64_t call[13 + reads + m->num_results]; /* a call_t of driver.h */
    memset(call, 0, sizeof call);
    call[0] = m->threads, call[1] = integer_in(OPERAND(0)), call[12] = is_heavy ? (intptr_t)SYMBOL(2) : 0;
    if (ATTRIBUTE(3)) {
        const format_t *const format = (const format_t *)OPERAND(1)->data;
        call[5] = (intptr_t)format->offsets, call[6] = (intptr_t)format->neighbours, call[7] = (intptr_t)format->edge_ids;
        for (int i = 0; i < 3; i++) call[2 + i] = format->divisions[is_heavy].counts[i], call[8 + i] = (intptr_t)format->divisions[is_heavy].tables[i];
    }
    const int64_t *buffer = &ATTRIBUTE(5);
    for (int64_t i = 0; i < reads + m->num_results; i++, buffer += 3 + buffer[2]) {
        const int64_t has_rows = buffer[1] >= 0, rank = has_rows + buffer[2];
        int64_t size[MAX_RANK] = {has_rows ? integer_in(OPERAND(buffer[1])) : 0};
        memcpy(size + has_rows, buffer + 3, 8 * buffer[2]);
        tensor_t *const x = i < reads ? OPERAND(first_read + i) : RESULT(i - reads);
        if (i >= reads) allocate(m, x, buffer[0], rank, size);
        for (int64_t axis = 0; axis < rank; axis++) EXPECT_SIZE(x->size[axis], size[axis]);
        if (!is_contiguous(x)) {
            /* The copy takes its place, for the kernels that follow. */
            tensor_t *const copy = copied(m, m->temporaries, x);
            release(x), share(x, copy), release(copy);
        }
        call[13 + i] = (intptr_t)x->data;
    }
    if (((int (*)(const void *, const void *))SYMBOL(0))(SYMBOL(1), call)) FAIL(NO_MEMORY, "a kernel could not allocate its working memory");
}
