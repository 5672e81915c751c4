/* Shares a kernel's rows among threads. The kernel supplies the functions below and these sizes, in numbers:
 *   SWEEPS   passes over a row's edges
 *   SCRATCH  working memory of a thread
 *   PACKED   matrices that all threads multiply by; with HAS_PRODUCTS, rows are costly and totals large
 *   STASH    values held per edge from one sweep to a later one
 *   PARTIAL  accumulators of one chunk of a hub
 *   TOTALS   sums over all rows, written to the last buffers in the order of TOTAL_SIZES
 *
 * A hub is cut into chunks. For each sweep, any thread reduces a chunk, and the results are merged in chunk order.
 * Totals are summed per task, then across tasks in order. So the thread that ran a task never affects the result. */

typedef struct {
    int64_t threads, rows, ranges, hubs, chunks;
    const int32_t *offsets, *neighbours, *edge_ids, *range_table, *hub_table, *chunk_table;
    const dense_t *dense;
    void *buffer[];
} call_t;

/* A phase from 0 to SWEEPS - 1 runs that sweep on one chunk. Phase SWEEPS finishes a hub. */
enum { WHOLE_ROWS = -1, FLAT_ROWS = 512, BLOCK_ROWS = 96, HEAVY_TASKS = 32, SUMMED_AT_ONCE = 64 };

typedef struct {
    int phase;
    int64_t first_row, end_row, first_edge, end_edge;
    real *scratch, *stash, *totals, *partial;
    const real *merged, *packed;
} task_t;

static void pack_matrices(const call_t *call, real *packed);
static void run_rows(const call_t *call, const task_t *task);
static void merge_partials(int sweep, real *into, const real *from);

INLINE void merge_sum(real *into, const real *from, int size) {
    for (int i = 0; i < size; i++) into[i] += from[i];
}

/* With winners, their edge ids follow the maxima. The earlier chunk wins a tie, and NaN wins over all. */
INLINE void merge_max(real *into, const real *from, int size, int with_winners) {
    for (int i = 0; i < size; i++) {
        if (!(from[i] > into[i]) && from[i] == from[i]) continue;
        into[i] = from[i];
        if (with_winners) memcpy(into + size + i, from + size + i, sizeof(real));
    }
}

static void add_totals(const call_t *call, const real *totals, int64_t tasks) {
    static const int sizes[] = {TOTAL_SIZES};
    for (int k = 0; sizes[k]; totals += sizes[k++]) {
        real *const result = call->buffer[FIRST_TOTAL + k];
#pragma omp for nowait
        for (int first = 0; first < sizes[k]; first += SUMMED_AT_ONCE) {
            const int count = sizes[k] - first < SUMMED_AT_ONCE ? sizes[k] - first : SUMMED_AT_ONCE;
            double sums[SUMMED_AT_ONCE] = {0};
            for (int64_t t = 0; t < tasks; t++) {
#pragma omp simd
                for (int i = 0; i < count; i++) sums[i] += totals[t * TOTALS + first + i];
            }
            for (int i = 0; i < count; i++) result[first + i] = sums[i];
        }
    }
}

static int64_t whole_lines(int64_t numbers) { return (numbers + 31) / 32 * 32; }

/* Returns nonzero if out of memory. */
int kernel(const call_t *call) {
    const int64_t flat_rows = HAS_PRODUCTS ? (call->rows / (HEAVY_TASKS * BLOCK_ROWS) + 1) * BLOCK_ROWS : FLAT_ROWS;
    const int64_t ranges = SWEEPS ? call->ranges : (call->rows + flat_rows - 1) / flat_rows;
    const int64_t hubs = call->hubs, chunks = call->chunks, tasks = ranges + hubs + chunks;
    const int64_t row_stash = (int64_t)STASH * CHUNK_EDGES, per_thread = whole_lines(SCRATCH + row_stash);
    const int64_t size = PACKED + call->threads * per_thread + tasks * TOTALS + chunks * (PARTIAL + row_stash);
    real *const memory = aligned_alloc(128, whole_lines(size + 1) * sizeof(real));
    if (!memory) return 1;
    real *const packed = memory + call->threads * per_thread, *const totals = packed + PACKED;
    real *const partials = totals + tasks * TOTALS, *const hub_stash = partials + chunks * PARTIAL;
    memset(totals + (ranges + hubs) * TOTALS, 0, chunks * TOTALS * sizeof(real));
    pack_matrices(call, packed);
    int64_t started = 0;

#pragma omp parallel num_threads(call->threads) if (tasks > 1)
    {
        real *const scratch = memory + __atomic_fetch_add(&started, 1, __ATOMIC_RELAXED) * per_thread;
        for (int sweep = 0; hubs && sweep < SWEEPS; sweep++) {
#pragma omp for schedule(dynamic)
            for (int64_t c = 0; c < chunks; c++) {
                const int32_t *chunk = call->chunk_table + 4 * c;
                run_rows(call, &(task_t){sweep, chunk[0], chunk[0] + 1, chunk[2], chunk[3], scratch,
                                         hub_stash + c * row_stash, totals + (ranges + hubs + c) * TOTALS,
                                         partials + c * PARTIAL, partials + (int64_t)chunk[1] * PARTIAL, packed});
            }
#pragma omp for schedule(dynamic)
            for (int64_t h = 0; h < hubs; h++) {
                const int32_t *hub = call->hub_table + 3 * h;
                for (int64_t c = hub[1] + 1; c < hub[2]; c++)
                    merge_partials(sweep, partials + (int64_t)hub[1] * PARTIAL, partials + c * PARTIAL);
            }
        }
#pragma omp for schedule(dynamic) nowait
        for (int64_t t = 0; t < ranges + hubs; t++) {
            task_t task = {WHOLE_ROWS, .scratch = scratch, .stash = scratch + SCRATCH, .packed = packed};
            task.totals = memset(totals + t * TOTALS, 0, TOTALS * sizeof(real));
            if (t >= ranges) {
                const int32_t *hub = call->hub_table + 3 * (t - ranges);
                task.phase = SWEEPS, task.first_row = hub[0], task.end_row = hub[0] + 1;
                task.merged = partials + (int64_t)hub[1] * PARTIAL;
            } else if (SWEEPS) {
                task.first_row = call->range_table[2 * t], task.end_row = call->range_table[2 * t + 1];
            } else {
                task.first_row = t * flat_rows;
                task.end_row = t + 1 < ranges ? task.first_row + flat_rows : call->rows;
            }
            run_rows(call, &task);
        }
        if (TOTALS) {
#pragma omp barrier
            add_totals(call, totals, tasks);
        }
    }
    free(memory);
    return 0;
}
