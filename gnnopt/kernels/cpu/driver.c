/* Shares a kernel's rows among threads. REAL_BITS, VECTOR_BYTES and CHUNK_EDGES are defined first.
 *
 * A hub is cut into chunks. For each sweep, any thread reduces a chunk, and the results are merged in chunk order.
 * Totals are summed per task, then across tasks in order. So the thread that ran a task never affects the result. */
#include "vector.h"
#include "dense.h"
#include "driver.h"

enum { FLAT_ROWS = 512, BLOCK_ROWS = 96, HEAVY_TASKS = 32, SUMMED_AT_ONCE = 64 };

static void add_totals(const kernel_t *kernel, const call_t *call, const real *totals, int64_t tasks, int64_t summed) {
    const int *const sizes = kernel->totals;
    for (int k = 0; sizes[k]; totals += sizes[k++]) {
        real *const result = call->buffer[kernel->first_total + k];
#pragma omp for nowait
        for (int first = 0; first < sizes[k]; first += SUMMED_AT_ONCE) {
            const int count = sizes[k] - first < SUMMED_AT_ONCE ? sizes[k] - first : SUMMED_AT_ONCE;
            double sums[SUMMED_AT_ONCE] = {0};
            for (int64_t t = 0; t < tasks; t++) {
#pragma omp simd
                for (int i = 0; i < count; i++) sums[i] += totals[t * summed + first + i];
            }
            for (int i = 0; i < count; i++) result[first + i] = sums[i];
        }
    }
}

static int64_t whole_lines(int64_t numbers) { return (numbers + 31) / 32 * 32; }

/* Returns nonzero if out of memory. */
int run(const kernel_t *kernel, const call_t *call) {
    const int64_t sweeps = kernel->sweeps, partial = kernel->partial;
    int64_t summed = 0;
    for (const int *size = kernel->totals; *size; size++) summed += *size;
    /* Rows that take products are costly, and each task has a copy of their large totals. */
    const int64_t flat_rows = call->dense ? (call->rows / (HEAVY_TASKS * BLOCK_ROWS) + 1) * BLOCK_ROWS : FLAT_ROWS;
    const int64_t ranges = sweeps ? call->ranges : (call->rows + flat_rows - 1) / flat_rows;
    const int64_t hubs = call->hubs, chunks = call->chunks, tasks = ranges + hubs + chunks;
    const int64_t row_stash = kernel->stash * CHUNK_EDGES, per_thread = whole_lines(kernel->scratch + row_stash);
    const int64_t size = kernel->packed + call->threads * per_thread + tasks * summed + chunks * (partial + row_stash);
    real *const memory = aligned_alloc(128, whole_lines(size + 1) * sizeof(real));
    if (!memory) return 1;
    real *const packed = memory + call->threads * per_thread, *const totals = packed + kernel->packed;
    real *const partials = totals + tasks * summed, *const hub_stash = partials + chunks * partial;
    memset(totals + (ranges + hubs) * summed, 0, chunks * summed * sizeof(real));
    kernel->pack_matrices(call, packed);
    int64_t started = 0;

#pragma omp parallel num_threads(call->threads) if (tasks > 1)
    {
        real *const scratch = memory + __atomic_fetch_add(&started, 1, __ATOMIC_RELAXED) * per_thread;
        for (int sweep = 0; hubs && sweep < sweeps; sweep++) {
#pragma omp for schedule(dynamic)
            for (int64_t c = 0; c < chunks; c++) {
                const int32_t *chunk = call->chunk_table + 4 * c;
                kernel->run_rows(call, &(task_t){sweep, chunk[0], chunk[0] + 1, chunk[2], chunk[3], scratch,
                                         hub_stash + c * row_stash, totals + (ranges + hubs + c) * summed,
                                         partials + c * partial, partials + (int64_t)chunk[1] * partial, packed});
            }
#pragma omp for schedule(dynamic)
            for (int64_t h = 0; h < hubs; h++) {
                const int32_t *hub = call->hub_table + 3 * h;
                for (int64_t c = hub[1] + 1; c < hub[2]; c++)
                    kernel->merge_partials(sweep, partials + (int64_t)hub[1] * partial, partials + c * partial);
            }
        }
#pragma omp for schedule(dynamic) nowait
        for (int64_t t = 0; t < ranges + hubs; t++) {
            task_t task = {WHOLE_ROWS, .scratch = scratch, .stash = scratch + kernel->scratch, .packed = packed};
            task.totals = memset(totals + t * summed, 0, summed * sizeof(real));
            if (t >= ranges) {
                const int32_t *hub = call->hub_table + 3 * (t - ranges);
                task.phase = sweeps, task.first_row = hub[0], task.end_row = hub[0] + 1;
                task.merged = partials + (int64_t)hub[1] * partial;
            } else if (sweeps) {
                task.first_row = call->range_table[2 * t], task.end_row = call->range_table[2 * t + 1];
            } else {
                task.first_row = t * flat_rows;
                task.end_row = t + 1 < ranges ? task.first_row + flat_rows : call->rows;
            }
            kernel->run_rows(call, &task);
        }
        if (summed) {
#pragma omp barrier
            add_totals(kernel, call, totals, tasks, summed);
        }
    }
    free(memory);
    return 0;
}
