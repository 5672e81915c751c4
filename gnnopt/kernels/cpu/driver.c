/* Shares a kernel's rows among threads. REAL_BITS, VECTOR_BYTES and CHUNK_EDGES are defined first.
 *
 * A hub is cut into chunks. For each sweep, any thread reduces a chunk, and the results are merged in chunk order.
 * Totals are summed per task, then across tasks in order. So the thread that ran a task never affects the result. */
#include "vector.h"
#include "dense.h"
#include "driver.h"
#include "threads.h"

enum { FLAT_ROWS = 512, BLOCK_ROWS = 96, HEAVY_TASKS = 32, SUMMED_AT_ONCE = 64, LIGHT_WORK = 1024, MOST_PARTS = 16 };

static void add_totals(const team_t *team, const kernel_t *kernel, const call_t *call, const real *totals, int64_t tasks, int64_t summed) {
    const int *const sizes = kernel->totals;
    for (int k = 0; sizes[k]; totals += sizes[k++]) {
        real *const result = call->buffer[kernel->first_total + k];
        FOR_OWN(part, (sizes[k] + SUMMED_AT_ONCE - 1) / SUMMED_AT_ONCE) {
            const int first = part * SUMMED_AT_ONCE;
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

JOB(run_tasks,
    const kernel_t *kernel; const call_t *call; int64_t ranges, parts, flat_rows, summed, per_thread;
    real *memory, *packed, *totals, *partials, *hub_stash;) {
    const int64_t sweeps = j.kernel->sweeps, partial = j.kernel->partial, row_stash = j.kernel->stash * CHUNK_EDGES;
    const int64_t hubs = j.call->hubs, chunks = j.call->chunks;
    real *const scratch = j.memory + team->worker * j.per_thread;
    for (int sweep = 0; hubs && sweep < sweeps; sweep++) {
        FOR_CLAIMED(c, chunks) {
            const int32_t *chunk = j.call->chunk_table + 4 * c;
            j.kernel->run_rows(j.call, &(task_t){sweep, chunk[0], chunk[0] + 1, chunk[2], chunk[3], scratch,
                                     j.hub_stash + c * row_stash, j.totals + (j.ranges + hubs + c) * j.summed,
                                     j.partials + c * partial, j.partials + (int64_t)chunk[1] * partial, j.packed});
        }
        barrier(team);
        FOR_CLAIMED(h, hubs) {
            const int32_t *hub = j.call->hub_table + 3 * h;
            for (int64_t c = hub[1] + 1; c < hub[2]; c++)
                j.kernel->merge_partials(sweep, j.partials + (int64_t)hub[1] * partial, j.partials + c * partial);
        }
        barrier(team);
    }
    FOR_CLAIMED(t, j.ranges + hubs) {
        task_t task = {WHOLE_ROWS, .scratch = scratch, .stash = scratch + j.kernel->scratch, .packed = j.packed};
        task.totals = memset(j.totals + t * j.summed, 0, j.summed * sizeof(real));
        if (t >= j.ranges) {
            const int32_t *hub = j.call->hub_table + 3 * (t - j.ranges);
            task.phase = sweeps, task.first_row = hub[0], task.end_row = hub[0] + 1;
            task.merged = j.partials + (int64_t)hub[1] * partial;
        } else if (sweeps) {
            const int32_t *const range = j.call->range_table + 2 * (t / j.parts);
            task.first_row = range[0] + (range[1] - range[0]) * (t % j.parts) / j.parts;
            task.end_row = range[0] + (range[1] - range[0]) * (t % j.parts + 1) / j.parts;
            if (task.first_row == task.end_row) continue;
        } else {
            task.first_row = t * j.flat_rows;
            task.end_row = t + 1 < j.ranges ? task.first_row + j.flat_rows : j.call->rows;
        }
        j.kernel->run_rows(j.call, &task);
    }
    if (j.summed) {
        barrier(team);
        add_totals(team, j.kernel, j.call, j.totals, j.ranges + hubs + chunks, j.summed);
    }
}

/* Returns nonzero if out of memory. */
int run(const kernel_t *kernel, const call_t *call) {
    const int64_t sweeps = kernel->sweeps, partial = kernel->partial;
    int64_t summed = 0;
    for (const int *size = kernel->totals; *size; size++) summed += *size;
    /* Tasks are cut finer where each row is much work and there are few of them. */
    const int64_t whole = sweeps ? call->ranges : call->rows / FLAT_ROWS, wanted = 1 + kernel->work / LIGHT_WORK;
    const int64_t parts = call->dense || whole >= HEAVY_TASKS ? 1 : wanted < MOST_PARTS ? wanted : MOST_PARTS;
    /* Rows that take products are costly, and each task has a copy of their large totals. */
    const int64_t flat_rows = call->dense ? (call->rows / (HEAVY_TASKS * BLOCK_ROWS) + 1) * BLOCK_ROWS : FLAT_ROWS / parts;
    const int64_t ranges = sweeps ? call->ranges * parts : (call->rows + flat_rows - 1) / flat_rows;
    const int64_t hubs = call->hubs, chunks = call->chunks, tasks = ranges + hubs + chunks;
    const int64_t row_stash = kernel->stash * CHUNK_EDGES, per_thread = whole_lines(kernel->scratch + row_stash);
    const int64_t size = kernel->packed + call->threads * per_thread + tasks * summed + chunks * (partial + row_stash);
    real *const memory = aligned_alloc(128, whole_lines(size + 1) * sizeof(real));
    if (!memory) return 1;
    real *const packed = memory + call->threads * per_thread, *const totals = packed + kernel->packed;
    real *const partials = totals + tasks * summed, *const hub_stash = partials + chunks * partial;
    memset(totals + (ranges + hubs) * summed, 0, chunks * summed * sizeof(real));
    kernel->pack_matrices(call, packed);
    SHARE(tasks > 1 ? call->threads : 1, run_tasks, kernel, call, ranges, parts, flat_rows, summed, per_thread, memory, packed, totals, partials, hub_stash);
    free(memory);
    return 0;
}
