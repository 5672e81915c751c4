/* Breadth-first search from one frontier, by workers that come and go as traversal/workers.py describes.
 * PATIENCE and the places of the board's fields are defined first, from that file. */
#include <sched.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#define READ(x) __atomic_load_n(&(x), __ATOMIC_ACQUIRE)
#define WRITE(x, value) __atomic_store_n(&(x), value, __ATOMIC_RELEASE)
#define ADD(x, value) __atomic_fetch_add(&(x), value, __ATOMIC_ACQ_REL)

enum { PUSH, PULL, SPARSE_SLICES, DENSE_SLICES };
enum { WIDTH = 16, TICKET_LOAD = 4096, SHARED_LOAD = 8 * TICKET_LOAD, BATCH = 1024 };

/* The host fills the fields up to `board`, and zeroes the rest. */
typedef struct {
    int32_t *hops;
    int64_t *trace, max_hops;
    int64_t end; /* The queue holds every node reached, in order of depth. */
    int64_t level, nodes, edges;
    const int32_t *out_offsets, *out_neighbours, *in_offsets, *in_neighbours;
    const int32_t *likely; /* Each node's in-neighbour of highest degree, which a search tends to reach first. */
    const int32_t *fours; /* Optional: four neighbours of each node, or three and a -1 that stands for the rest. */
    const int32_t *slice_offsets, *slice_rows; /* Optional: if given, every step uses them. */
    const uint16_t *slice_masks;
    uint16_t *frontier_bits;
    int32_t *groups, *queue;
    int64_t *board, finished;
    int64_t first, last, step, items, tickets, load, explored, low_levels, opened_at;
    int64_t padding[8], unclaimed, unfinished;
} search_t;

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

typedef struct {
    search_t *search;
    int is_shared, count;
    int32_t nodes[BATCH];
} found_t;

static void flush(found_t *found) {
    memcpy(found->search->queue + ADD(found->search->end, found->count), found->nodes, 4 * found->count);
    found->count = 0;
}

static inline void visit(found_t *found, int32_t *hops, int32_t node, int32_t depth) {
    if (__atomic_load_n(hops + node, __ATOMIC_RELAXED) >= 0) return;
    if (!found->is_shared) hops[node] = depth;
    else if (__atomic_exchange_n(hops + node, depth, __ATOMIC_RELAXED) >= 0) return;
    found->nodes[found->count++] = node;
    if (found->count == BATCH) flush(found);
}

/* Alone, a worker appends without a branch: whether a neighbour is new cannot be predicted. */
#define APPEND(node)                                       \
    do {                                                   \
        const int32_t next = node, known = hops[next];     \
        queue[end] = next, end += (uint32_t)known >> 31;   \
        hops[next] = (uint32_t)known < depth ? known : depth; \
    } while (0)

static void push_alone(search_t *s) {
    int32_t *const restrict hops = s->hops, *const restrict queue = s->queue;
    const int32_t *const offsets = s->out_offsets, *const neighbours = s->out_neighbours, *const fours = s->fours;
    const uint32_t depth = s->level + 1;
    int64_t end = s->end;
    for (int64_t i = s->first, last = s->last; i < last; i++) {
        const int64_t node = queue[i];
        if (fours) {
            const int32_t *four = fours + 4 * node;
            __builtin_prefetch(fours + 4 * (int64_t)queue[i + 16 < end ? i + 16 : i]);
            APPEND(four[0]); APPEND(four[1]); APPEND(four[2]);
            if (__builtin_expect(four[3] >= 0, 1)) {
                APPEND(four[3]);
                continue;
            }
        }
        for (int64_t j = offsets[node] + (fours ? 3 : 0), stop = offsets[node + 1]; j < stop; j++) APPEND(neighbours[j]);
    }
    s->end = end;
}

static void test_slices(search_t *s, found_t *found, int64_t group) {
    typedef uint16_t masks_t __attribute__((vector_size(2 * WIDTH), aligned(2)));
    const uint16_t bits = s->frontier_bits[group];
    if (!bits) return;
    s->frontier_bits[group] = 0;
    for (int64_t i = s->slice_offsets[group], stop = s->slice_offsets[group + 1]; i < stop; i += WIDTH) {
        const union { masks_t masks; uint64_t words[4]; } hits = {(masks_t)((*(const masks_t *)(s->slice_masks + i) & bits) != 0) & 1};
        for (int w = 0; w < 4; w++)
            for (uint64_t word = hits.words[w]; word; word &= word - 1) {
                const int64_t slice = i + 4 * w + __builtin_ctzll(word) / 16;
                if (slice < stop) visit(found, s->hops, s->slice_rows[slice], s->level + 1);
            }
    }
}

/* Most nodes are settled by their likely neighbour, without a branch. Only the rest walk their lists. */
static void pull(search_t *s, found_t *found, int64_t first, int64_t end) {
    int32_t *const hops = s->hops, *const nodes = found->nodes, rest[BATCH];
    const int32_t *const offsets = s->in_offsets, *const neighbours = s->in_neighbours, *const likely = s->likely, level = s->level;
    int count = 0, left = 0;
    for (int64_t node = first; node < end; node++) {
        const int is_open = hops[node] < 0, is_hit = __atomic_load_n(hops + likely[node], __ATOMIC_RELAXED) == level;
        nodes[count] = rest[left] = node, count += is_open & is_hit, left += is_open & !is_hit;
    }
    for (int i = 0; i < left; i++)
        for (int64_t j = offsets[rest[i]], stop = offsets[rest[i] + 1]; j < stop; j++)
            if (__atomic_load_n(hops + neighbours[j], __ATOMIC_RELAXED) == level) {
                nodes[count++] = rest[i];
                break;
            }
    for (int i = 0; i < count; i++) __atomic_store_n(hops + nodes[i], level + 1, __ATOMIC_RELAXED);
    found->count = count, flush(found);
}

static void run_items(search_t *s, int64_t first, int64_t end, int is_shared) {
    found_t found;
    found.search = s, found.is_shared = is_shared, found.count = 0;
    int32_t *const hops = s->hops;
    const int32_t level = s->level;
    if (s->step == PULL) {
        for (; first < end; first += BATCH) pull(s, &found, first, first + BATCH < end ? first + BATCH : end);
    } else if (s->step == PUSH) {
        for (const int32_t *node = s->queue + s->first + first; node < s->queue + s->first + end; node++)
            for (int64_t j = s->out_offsets[*node], stop = s->out_offsets[*node + 1]; j < stop; j++)
                visit(&found, hops, s->out_neighbours[j], level + 1);
    } else {
        for (int64_t i = first; i < end; i++) test_slices(s, &found, s->step == DENSE_SLICES ? i : s->groups[i]);
    }
    flush(&found);
}

static void choose_step(search_t *s) {
    const int64_t count = s->last - s->first;
    if (s->slice_offsets) {
        const int64_t groups = (s->nodes + WIDTH - 1) / WIDTH;
        s->items = s->load = 0;
        for (int64_t i = s->first; i < s->last; i++) {
            const int32_t group = s->queue[i] / WIDTH;
            if (!s->frontier_bits[group])
                s->groups[s->items++] = group, s->load += s->slice_offsets[group + 1] - s->slice_offsets[group];
            s->frontier_bits[group] |= 1 << s->queue[i] % WIDTH;
        }
        s->step = 4 * s->items > groups ? DENSE_SLICES : SPARSE_SLICES;
        if (s->step == DENSE_SLICES) s->items = groups;
        return;
    }
    int64_t leaving = s->fours ? count * s->edges / s->nodes : 0;
    for (int64_t i = s->first; !s->fours && i < s->last; i++) leaving += s->out_offsets[s->queue[i] + 1] - s->out_offsets[s->queue[i]];
    /* A node not yet reached looks at in-edges until one comes from the frontier. Each costs a mispredicted branch. */
    const int64_t unexplored = s->edges - s->explored, unreached = s->nodes - s->last;
    const double tries = (double)unreached * unexplored / (leaving + 1);
    const int64_t pulling = s->nodes / 2 + 2 * unreached + (tries < unexplored - leaving ? tries : unexplored - leaving) / 4;
    s->step = !s->fours && pulling < leaving ? PULL : PUSH;
    s->items = s->step == PULL ? s->nodes : count, s->load = s->step == PULL ? pulling : leaving, s->explored += leaving;
}

static int64_t ask_if_needed(search_t *s) {
    int64_t *const box = s->board;
    s->low_levels = s->load < READ(box[SHRINK_BELOW]) ? s->low_levels + 1 : 0;
    if (s->load <= READ(box[GROW_ABOVE]) && s->low_levels < PATIENCE) return 0;
    WRITE(box[LOAD], s->load), ADD(box[REQUESTS], 1), s->low_levels = 0;
    return 1;
}

/* Closes the level, if there was one, and opens the next. Only one worker is ever here. */
static void advance(search_t *s) {
    if (s->trace) {
        const int64_t now = nanoseconds(), entry[] = {s->last - s->first, s->load, s->step, READ(s->board[GRANTED]), now - s->opened_at};
        if (s->last) memcpy(s->trace + 5 * s->level, entry, sizeof entry);
        s->opened_at = now;
    }
    s->level += s->last > 0, s->first = s->last, s->last = s->end;
    if (s->first == s->last || s->last == s->nodes || s->level == s->max_hops || READ(s->board[STOP])) {
        WRITE(s->finished, 1);
        return;
    }
    choose_step(s);
    const int is_shared = (ask_if_needed(s) || READ(s->board[GRANTED]) > 1) && s->load >= SHARED_LOAD;
    s->tickets = !is_shared ? 1 : s->load / TICKET_LOAD < s->items ? s->load / TICKET_LOAD : s->items;
    s->unfinished = s->tickets;
    WRITE(s->unclaimed, s->tickets);
}

/* Worker 0 is the host's own thread, so it returns to answer a request, and now and then for signals. Others return
 * once released. The result says whether the search is over. */
int work(search_t *s, int64_t worker) {
    const int64_t requests = READ(s->board[REQUESTS]), deadline = nanoseconds() + 50000000;
    if (!worker && !s->last && !s->finished) {
        memset(s->hops, -1, 4 * s->nodes);
        for (int64_t i = 0; i < s->end; i++) s->hops[s->queue[i]] = 0;
        advance(s);
    }
    for (int64_t idle = 0, turn = 0; !READ(s->finished); turn++) {
        if (worker ? worker >= READ(s->board[GRANTED]) || READ(s->board[STOP]) : READ(s->board[REQUESTS]) != requests) return 0;
        if (!worker && turn % 64 == 63 && nanoseconds() > deadline) return 0;
        /* A level with one ticket stays with worker 0, whose cache holds the frontier. */
        int64_t left = READ(s->unclaimed);
        if (left > (worker > 0) && __atomic_compare_exchange_n(&s->unclaimed, &left, left - 1, 0, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED)) {
            const int64_t ticket = s->tickets - left;
            if (s->tickets == 1 && s->step == PUSH) push_alone(s);
            else run_items(s, s->items * ticket / s->tickets, s->items * (ticket + 1) / s->tickets, s->tickets > 1);
            if (ADD(s->unfinished, -1) == 1) advance(s);
            idle = 0;
        } else if (++idle > 20000) {
            worker ? nanosleep(&(struct timespec){0, 50000}, 0) : sched_yield();
        }
    }
    return 1;
}
