/* The subgraph round some nodes. */
#include <stdint.h>

typedef struct {
    const int32_t *offsets, *neighbours, *edge_ids;
} lists_t;

typedef struct {
    lists_t walked, listed;
    int32_t *marks, *queue;
} walk_t;

/* Marks each node within `hops` of the seeds with its distance, lists it in the queue, and returns their number. */
int reach(const walk_t *w, const int32_t *seeds, int64_t count, int64_t hops) {
    const int32_t *const offsets = w->walked.offsets, *const neighbours = w->walked.neighbours;
    int32_t *const marks = w->marks, *const queue = w->queue;
    int64_t end = 0;
    for (int64_t i = 0; i < count; i++) queue[end] = seeds[i], end += marks[seeds[i]] < 0, marks[seeds[i]] = 0;
    for (int64_t i = 0; i < end && marks[queue[i]] < hops; i++) {
        const uint32_t depth = marks[queue[i]] + 1;
        for (int64_t j = offsets[queue[i]], stop = offsets[queue[i] + 1]; j < stop; j++) {
            const uint32_t node = neighbours[j], known = marks[node];
            queue[end] = node, end += known >> 31, marks[node] = known < depth ? known : depth;
        }
    }
    return end;
}

/* Replaces the mark of each node in the queue by its place there, and returns how many edges the nodes have. */
int number(const walk_t *w, int64_t count, int32_t *distances) {
    int edges = 0;
    for (int64_t i = 0; i < count; i++) {
        const int32_t node = w->queue[i];
        distances[i] = w->marks[node], w->marks[node] = i, edges += w->listed.offsets[node + 1] - w->listed.offsets[node];
    }
    return edges;
}

/* Keeps the edges whose ends both have a mark, and returns their number. `out` has three rows of `room`, which is more
 * than the nodes have edges: the place of the node that lists an edge, that of its other end, and the edge's id. */
int list_edges(const walk_t *w, int64_t count, int32_t *out, int64_t room) {
    const int32_t *const offsets = w->listed.offsets, *const neighbours = w->listed.neighbours, *const edge_ids = w->listed.edge_ids;
    const int32_t *const marks = w->marks, *const nodes = w->queue;
    int32_t *const own = out, *const others = out + room, *const ids = out + 2 * room;
    int64_t kept = 0;
    for (int64_t i = 0; i < count; i++) {
        const int64_t ahead = offsets[nodes[i + 8 < count ? i + 8 : i]], first = kept;
        for (int line = 0; line < 3; line++) __builtin_prefetch(neighbours + ahead + 16 * line), __builtin_prefetch(edge_ids + ahead + 16 * line);
        for (int64_t j = offsets[nodes[i]], stop = offsets[nodes[i] + 1]; j < stop; j++) ids[kept] = j, kept += marks[neighbours[j]] >= 0;
        for (int64_t k = first; k < kept; k++) own[k] = i, others[k] = marks[neighbours[ids[k]]], ids[k] = edge_ids[ids[k]];
    }
    return kept;
}

/* Sorts such rows by id. With a bit for each edge of the graph, an edge's place is the number of set bits before its own.
 * `bits` is zero, and is followed by room for a count for each word. */
void sort_edges(int64_t count, const int32_t *rows, int64_t room, int64_t words, uint64_t *bits, int32_t *sorted) {
    const uint32_t *const ids = (const uint32_t *)rows + 2 * room;
    int32_t *const before = (int32_t *)(bits + words);
    for (int64_t k = 0; k < count; k++) bits[ids[k] / 64] |= 1ull << ids[k] % 64;
    for (int64_t w = 0, total = 0; w < words; w++) before[w] = total, total += __builtin_popcountll(bits[w]);
    for (int64_t k = 0; k < count; k++) {
        const int64_t id = ids[k], place = before[id / 64] + __builtin_popcountll(bits[id / 64] & ((1ull << id % 64) - 1));
        sorted[place] = rows[k], sorted[count + place] = rows[room + k], sorted[2 * count + place] = id;
    }
}
