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

/* The loads of a neighbour's row that would miss a cache of `room` rows, which forgets the oldest.
 * `stamps` has a zero for each neighbour. */
void count_misses(int64_t edges, int64_t room, const int32_t *neighbours, int32_t *stamps, int64_t *count) {
    int64_t misses = 0;
    for (int64_t j = 0; j < edges; j++) {
        const int32_t stamp = stamps[neighbours[j]], is_absent = !stamp | (misses - stamp >= room);
        misses += is_absent;
        stamps[neighbours[j]] = is_absent ? misses : stamp;
    }
    *count = misses;
}

/* The same lists with the rows in another order. */
void regroup(int64_t num_rows, const int32_t *order, const int32_t *offsets, const int32_t *neighbours, const int32_t *edge_ids,
             int32_t *new_offsets, int32_t *new_neighbours, int32_t *new_edge_ids) {
    new_offsets[0] = 0;
    for (int64_t r = 0; r < num_rows; r++) new_offsets[r + 1] = new_offsets[r] + offsets[order[r] + 1] - offsets[order[r]];
    for (int64_t r = 0; r < num_rows; r++) {
        const int64_t first = offsets[order[r]], bytes = 4 * (int64_t)(new_offsets[r + 1] - new_offsets[r]);
        const int64_t later = offsets[order[r + 8 < num_rows ? r + 8 : r]];
        __builtin_prefetch(neighbours + later), __builtin_prefetch(edge_ids + later);
        memcpy(new_neighbours + new_offsets[r], neighbours + first, bytes);
        memcpy(new_edge_ids + new_offsets[r], edge_ids + first, bytes);
    }
}

/* Orders the rows so that those which share neighbours are close, in linear time. Breadth-first search grows a patch of
 * rows, through their neighbours' own rows, and the next patch starts at the rim of the earliest one that has any. The rim
 * of one whole search would outgrow the cache.
 *
 * `others` lists the rows of each neighbour, and `cursors` starts as a copy of their offsets. `is_placed` is zero. */
void order_rows(int64_t num_rows, int64_t patch, const int32_t *offsets, const int32_t *neighbours,
                const int32_t *other_offsets, const int32_t *others, int32_t *cursors, uint8_t *is_placed, int32_t *order) {
    int64_t placed = 0, unseen = 0, head = 0, full = patch, rim = 0, rim_edge = 0;
    while (placed < num_rows) {
        if (placed >= full) head = placed, full = placed + patch;
        if (head == placed && rim == placed) {
            while (is_placed[unseen]) unseen++;
            is_placed[order[placed++] = unseen] = 1;
            continue;
        }
        const int grows = head < placed;
        const int64_t row = order[grows ? head++ : rim], most = grows ? full : placed + 1;
        int64_t j = offsets[row] + (grows ? 0 : rim_edge);
        for (; j < offsets[row + 1]; j++) {
            for (int32_t *const next = cursors + neighbours[j]; *next < other_offsets[neighbours[j] + 1] && placed < most; ++*next)
                if (!is_placed[others[*next]]) is_placed[order[placed++] = others[*next]] = 1;
            if (placed == most) break;
        }
        if (!grows) rim += placed < most, rim_edge = placed < most ? 0 : j - offsets[row];
    }
}
