/* Groups a graph's validated edges by row, and divides the rows into the tasks of driver.h. */
#include <stdint.h>
#include <string.h>

/* A stable counting sort. `offsets` has room for num_rows + 2 numbers. */
void group(int64_t edges, int64_t num_rows, const int32_t *rows, const int32_t *others, int32_t *offsets,
           int32_t *neighbours, int32_t *edge_ids) {
    int unsorted = 0;
#pragma omp simd reduction(| : unsorted)
    for (int64_t e = 1; e < edges; e++) unsorted |= rows[e] < rows[e - 1];
    memset(offsets, 0, (num_rows + 2) * sizeof *offsets);
    if (!unsorted) {
        memcpy(neighbours, others, edges * sizeof *others);
        for (int64_t e = 0; e < edges; e++) edge_ids[e] = e, offsets[rows[e] + 1] = e + 1;
        for (int64_t r = 0; r < num_rows; r++) offsets[r + 1] = offsets[r + 1] > offsets[r] ? offsets[r + 1] : offsets[r];
        return;
    }
    for (int64_t e = 0; e < edges; e++) offsets[rows[e] + 2]++;
    for (int64_t r = 0; r < num_rows; r++) offsets[r + 2] += offsets[r + 1];
    for (int64_t e = 0; e < edges; e++) {
        const int32_t place = offsets[rows[e] + 1]++;
        neighbours[place] = others[e], edge_ids[place] = e;
    }
}

/* A task's cost counts its edges, and this many for each row. */
enum { ROW_COST = 4, RANGE_COST = 4096 };

/* The division depends on the graph alone, so that no result depends on the number of threads.
 *   ranges  [first row, last row + 1] of each run of ordinary rows
 *   hubs    [row, first chunk, last chunk + 1] of each row with more than chunk_edges edges
 *   chunks  [row, the hub's first chunk, first edge, last edge + 1] of each piece of a hub
 * With no tables it only counts their entries. */
void divide(int64_t num_rows, int64_t chunk_edges, const int32_t *offsets, int64_t *counts, int32_t *ranges,
            int32_t *hubs, int32_t *chunks) {
    int64_t num_ranges = 0, num_hubs = 0, num_chunks = 0, first = 0;
    for (int64_t r = 0; r <= num_rows; r++) {
        const int is_hub = r < num_rows && offsets[r + 1] - offsets[r] > chunk_edges;
        if (r > first && (r == num_rows || is_hub || offsets[r] - offsets[first] + ROW_COST * (r - first) >= RANGE_COST)) {
            if (ranges) memcpy(ranges + 2 * num_ranges, (int32_t[]){first, r}, 8);
            num_ranges++, first = r;
        }
        if (!is_hub) continue;
        const int64_t own = num_chunks, end = offsets[r + 1];
        for (int64_t e = offsets[r]; e < end; e += chunk_edges, num_chunks++)
            if (ranges) memcpy(chunks + 4 * num_chunks, (int32_t[]){r, own, e, e + chunk_edges < end ? e + chunk_edges : end}, 16);
        if (ranges) memcpy(hubs + 3 * num_hubs, (int32_t[]){r, own, num_chunks}, 12);
        num_hubs++, first = r + 1;
    }
    counts[0] = num_ranges, counts[1] = num_hubs, counts[2] = num_chunks;
}
