/* Groups a graph's validated edges by row, and divides the rows into the tasks of driver.c.
 * The sizes in edges.py are defined first. */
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
#pragma omp simd
        for (int32_t e = 0; e < edges; e++) edge_ids[e] = e;
        for (int64_t e = 0; e < edges; e++) offsets[rows[e] + 1] = e + 1;
        for (int32_t r = 1, end = 0; r <= num_rows; r++) offsets[r] = end = offsets[r] > end ? offsets[r] : end;
        return;
    }
    for (int64_t e = 0; e < edges; e++) offsets[rows[e] + 2]++;
    for (int64_t r = 0; r < num_rows; r++) offsets[r + 2] += offsets[r + 1];
    for (int64_t e = 0; e < edges; e++) {
        const int32_t place = offsets[rows[e] + 1]++;
        neighbours[place] = others[e], edge_ids[place] = e;
    }
}

/* The division depends on the graph alone, so that no result depends on the number of threads.
 *   ranges  [first row, last row + 1] of each run of ordinary rows
 *   hubs    [row, first chunk, last chunk + 1] of each row with more than CHUNK_EDGES edges
 *   chunks  [row, the hub's first chunk, first edge, last edge + 1] of each piece of a hub
 * `counts` gets the number of entries in each. */
void divide(int64_t num_rows, int64_t range_cost, const int32_t *offsets, int32_t *counts, int32_t *ranges,
            int32_t *hubs, int32_t *chunks) {
    int64_t num_ranges = 0, num_hubs = 0, num_chunks = 0, first = 0;
    for (int64_t r = 0; r <= num_rows; r++) {
        const int is_hub = r < num_rows && offsets[r + 1] - offsets[r] > CHUNK_EDGES;
        const int is_full = offsets[r] - offsets[first] + ROW_COST * (r - first) >= range_cost;
        if (r > first && (r == num_rows || is_hub || is_full)) {
            memcpy(ranges + 2 * num_ranges, (int32_t[]){first, r}, 8);
            num_ranges++, first = r;
        }
        if (!is_hub) continue;
        const int64_t own = num_chunks, end = offsets[r + 1];
        for (int64_t e = offsets[r]; e < end; e += CHUNK_EDGES, num_chunks++)
            memcpy(chunks + 4 * num_chunks, (int32_t[]){r, own, e, e + CHUNK_EDGES < end ? e + CHUNK_EDGES : end}, 16);
        memcpy(hubs + 3 * num_hubs, (int32_t[]){r, own, num_chunks}, 12);
        num_hubs++, first = r + 1;
    }
    counts[0] = num_ranges, counts[1] = num_hubs, counts[2] = num_chunks;
}
