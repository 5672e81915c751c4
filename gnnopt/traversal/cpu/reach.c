/* Searches from 64 sources at once, one bit of a word for each. */
#include <stdint.h>
#include <stdlib.h>
#include "threads.h"

typedef struct {
    const int32_t *out_offsets, *out_neighbours, *in_offsets, *in_neighbours;
} graph_t;

/* The nodes from `first` have no edge to others. Source i's hops go to out + place + i * stride. */
typedef struct {
    int64_t first, nodes, first_source, sources, place;
} job_t;

/* Bit b of each hop count, plus one, is kept in plane b. Half words let the compiler expand eight nodes at a time. */
static void expand(const uint32_t *planes, int num_planes, int64_t nodes, int sources, int32_t *out, int64_t stride) {
    for (int64_t start = 0; start < nodes; start += 512) {
        const int count = nodes - start < 512 ? nodes - start : 512;
        for (int s = 0; s < sources; s++) {
            int32_t *restrict hops = out + s * stride + start;
            for (int b = 0; b < num_planes; b++) {
                const uint32_t *plane = planes + (2 * b + s / 32) * nodes + start;
#pragma omp simd
                for (int i = 0; i < count; i++) hops[i] = (b ? hops[i] : -1) + ((plane[i] >> s % 32 & 1) << b);
            }
        }
    }
}

static int search(const graph_t *g, const job_t *job, const int32_t *sources, int64_t max_hops, int32_t *out, int64_t stride) {
    const int64_t first = job->first, n = job->nodes, edges = g->out_offsets[first + n] - g->out_offsets[first];
    const int32_t *const outs = g->out_offsets + first, *const ins = g->in_offsets + first;
    /* Pages of planes that no depth needs are never touched. */
    uint64_t *const seen = calloc(8 * (4 * n + 1 + (64 - __builtin_clzll(n)) * n), 1);
    if (!seen) return 1;
    uint64_t *frontier = seen + n, *next = frontier + n;
    int32_t *active = (int32_t *)(next + n), *reached = active + n + 1;
    uint32_t *const planes = (uint32_t *)(next + 2 * n + 1);
    int64_t count = 0, level = 0;
    for (int s = 0; s < job->sources; s++) {
        const int32_t node = sources[job->first_source + s] - first;
        active[count] = node, count += !frontier[node], frontier[node] |= 1ull << s;
    }
    for (; count; level++) {
        int64_t leaving = 0, found = 0;
        uint64_t going = 0;
        for (int64_t i = 0; i < count; i++) {
            const int32_t node = active[i];
            seen[node] |= frontier[node], going |= frontier[node], leaving += outs[node + 1] - outs[node];
            for (uint64_t bits = level + 1; bits; bits &= bits - 1) {
                uint32_t *const plane = planes + 2 * __builtin_ctzll(bits) * n + node;
                plane[0] |= frontier[node], plane[n] |= frontier[node] >> 32;
            }
        }
        if (level != max_hops && 6 * leaving > edges) {
            for (int64_t node = 0; node < n; node++) {
                uint64_t bits = 0;
                for (int64_t j = ins[node], stop = going & ~seen[node] ? ins[node + 1] : 0; j < stop; j++) bits |= frontier[g->in_neighbours[j] - first];
                next[node] = bits & ~seen[node], reached[found] = node, found += next[node] != 0;
            }
        } else if (level != max_hops) {
            for (int64_t i = 0; i < count; i++)
                for (int64_t j = outs[active[i]], stop = outs[active[i] + 1]; j < stop; j++) {
                    const int32_t node = g->out_neighbours[j] - first;
                    const uint64_t bits = frontier[active[i]] & ~seen[node];
                    reached[found] = node, found += (bits != 0) & !next[node], next[node] |= bits;
                }
        }
        for (int64_t i = 0; i < count; i++) frontier[active[i]] = 0;
        uint64_t *const spent = frontier;
        int32_t *const listed = active;
        frontier = next, next = spent, active = reached, reached = listed, count = found;
    }
    expand(planes, 64 - __builtin_clzll(level), n, job->sources, out + job->place, stride);
    free(seen);
    return 0;
}

JOB(search_each,
    const graph_t *g; const job_t *jobs; const int32_t *sources; int32_t *out; int64_t num_jobs, max_hops, stride; int *failed;) {
    FOR_CLAIMED(i, j.num_jobs)
        if (search(j.g, j.jobs + i, j.sources, j.max_hops, j.out, j.stride)) RAISE_FLAG(j.failed);
}

/* Returns nonzero if out of memory. */
int search_many(int64_t threads, const graph_t *g, const job_t *jobs, int64_t num_jobs, const int32_t *sources,
                int64_t max_hops, int32_t *out, int64_t stride) {
    int failed = 0;
    SHARE(num_jobs > 1 ? threads : 1, search_each, g, jobs, sources, out, num_jobs, max_hops, stride, &failed);
    return failed;
}
