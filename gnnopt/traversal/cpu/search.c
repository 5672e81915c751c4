/* Breadth-first search from one frontier, by workers that come and go as traversal/workers.py describes.
 * PATIENCE and the places of the board's fields are defined first, from that file. */
#include <sched.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#define READ(x) __atomic_load_n(&(x), __ATOMIC_ACQUIRE)
#define WRITE(x, value) __atomic_store_n(&(x), value, __ATOMIC_RELEASE)
#define ADD(x, value) __atomic_fetch_add(&(x), value, __ATOMIC_ACQ_REL)

#define UNROLLED _Pragma("GCC unroll 4")

enum { PUSH, PULL, SPARSE_SLICES, DENSE_SLICES, DENSE_PUSH };
enum { WIDTH = 16, TICKET_LOAD = 4096, SHARED_LOAD = 8 * TICKET_LOAD, BATCH = 1024, SAMPLE = 2048 };
enum { MASKS_PER_EDGE = 3 }; /* So many are pushed in the time that following an edge of a list takes. */

/* A bitmap has a bit for each node. A mask is those of a node's neighbours that lie in one word of it. Each node's masks
 * are padded to whole bundles, which spares most branches. */
typedef struct {
    uint32_t word, bits;
} mask_t;
typedef mask_t bundle_t[4];

/* The host fills the fields up to `board`, and zeroes the rest. */
typedef struct {
    int32_t *hops;
    int64_t *trace, max_hops;
    int64_t end; /* The queue holds every node reached, in order of depth. */
    int64_t level, nodes, edges, words;
    const int32_t *offsets, *neighbours;
    const int32_t *fours; /* Either this: four neighbours of each node, or three and a -1 that stands for the rest. */
    const uint32_t *out_offsets, *in_offsets; /* Or these. */
    const bundle_t *outs, *ins;
    const mask_t *likely;
    const int32_t *slice_offsets, *slice_rows; /* Optional: if given, every step uses them. */
    const uint16_t *slice_masks;
    uint16_t *frontier_bits;
    uint32_t *bitmaps; /* Of the nodes seen, then one for each worker's finds, which is clear between levels. */
    int32_t *groups, *queue;
    int64_t *board, finished;
    int64_t first, last, step, items, tickets, load, explored, low_levels, opened_at;
    int64_t marked, is_collecting, finders;
    int64_t padding[8], unclaimed, unfinished;
} search_t;

/* Groups lists into masks. `scratch` is zero, with two numbers for each word. If `likely` is given, it gets each node's
 * mask whose members have most edges by `others`: a search tends to reach one of those first. */
void build_masks(int64_t nodes, const int32_t *offsets, const int32_t *neighbours, const int32_t *others,
                 uint32_t (*scratch)[2], uint32_t *bundle_offsets, mask_t *masks, mask_t *likely) {
    int64_t end = bundle_offsets[0] = 0;
    for (int64_t node = 0; node < nodes; node++) {
        const int64_t first = end;
        for (int64_t j = offsets[node]; j < offsets[node + 1]; j++) {
            const uint32_t other = neighbours[j];
            uint32_t *const entry = scratch[other / 32];
            if (other == node) continue;
            masks[end].word = other / 32, end += !entry[0], entry[0] |= 1u << other % 32;
            if (likely) entry[1] += others[other + 1] - others[other];
        }
        int64_t best = first, most = 0;
        for (int64_t i = first; i < end; i++) {
            uint32_t *const entry = scratch[masks[i].word];
            best = entry[1] > most ? i : best, most = entry[1] > most ? entry[1] : most;
            masks[i].bits = entry[0], entry[0] = entry[1] = 0;
        }
        if (likely) likely[node] = end > first ? masks[best] : (mask_t){0, 0};
        for (; end % 4; end++) masks[end] = (mask_t){masks[first].word, 0};
        bundle_offsets[node + 1] = end / 4;
    }
}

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
    const int32_t *const offsets = s->offsets, *const neighbours = s->neighbours, *const fours = s->fours;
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

static void push_masks(search_t *s, uint32_t *restrict finds, int64_t first, int64_t end) {
    const int32_t *const frontier = s->queue + s->first;
    const uint32_t *const offsets = s->out_offsets;
    const bundle_t *const outs = s->outs;
    for (int64_t i = first; i < end; i++) {
        __builtin_prefetch(outs + offsets[frontier[i + 8 < end ? i + 8 : i]]);
        for (const bundle_t *bundle = outs + offsets[frontier[i]], *stop = outs + offsets[frontier[i] + 1]; bundle < stop; bundle++)
            UNROLLED for (int k = 0; k < 4; k++) finds[(*bundle)[k].word] |= (*bundle)[k].bits;
    }
}

static inline int touches(const mask_t *bundle, const uint32_t *seen) {
    uint32_t hits = 0;
    UNROLLED for (int k = 0; k < 4; k++) hits |= seen[bundle[k].word] & bundle[k].bits;
    return hits != 0;
}

/* For a range of words. An in-neighbour that was seen, of a node that was not, is on the frontier. Most nodes are settled
 * by their likely mask or their first bundles, without a branch. Only the rest walk their lists. */
static void pull(search_t *s, uint32_t *restrict finds, int64_t first, int64_t end) {
    const uint32_t *const seen = s->bitmaps, *const offsets = s->in_offsets;
    const bundle_t *const ins = s->ins;
    const mask_t *const likely = s->likely;
    uint32_t rest[BATCH];
    int64_t left = 0;
    for (int64_t w = first; w < end; w++) {
        uint32_t hits = 0;
        for (uint32_t open = ~seen[w]; open; open &= open - 1) {
            const int64_t node = 32 * w + __builtin_ctz(open);
            const uint32_t is_hit = (seen[likely[node].word] & likely[node].bits) != 0;
            hits |= open & -open & -is_hit, rest[left] = node, left += (likely[node].bits != 0) - is_hit;
        }
        finds[w] = hits;
    }
    for (int round = 0; round < 2; round++) {
        const int64_t count = left;
        left = 0;
        for (int64_t i = 0; i < count; i++) {
            const uint32_t node = rest[i], at = offsets[node] + round, is_hit = touches(ins[at], seen);
            finds[node / 32] |= is_hit << node % 32, rest[left] = node, left += !is_hit & (at + 1 < offsets[node + 1]);
        }
    }
    for (int64_t i = 0; i < left; i++)
        for (int64_t j = offsets[rest[i]] + 2, stop = offsets[rest[i] + 1]; j < stop; j++)
            if (touches(ins[j], seen)) {
                finds[rest[i] / 32] |= 1u << rest[i] % 32;
                break;
            }
}

typedef int32_t eight_t __attribute__((vector_size(32), aligned(4)));

/* The places of each byte's set bits. */
static eight_t places[256];
__attribute__((constructor)) static void fill_places(void) {
    for (int byte = 0; byte < 256; byte++)
        for (int bits = byte, i = 0; bits; bits &= bits - 1) places[byte][i++] = __builtin_ctz(bits);
}

/* Moves a range of words of the workers' finds to the queue. */
static void collect(search_t *s, found_t *found, int64_t first, int64_t end) {
    uint32_t *const restrict seen = s->bitmaps, *const restrict finds = seen + s->words;
    int32_t *const restrict hops = s->hops, *const restrict nodes = found->nodes, depth = s->level + 1;
    const int64_t whole_words = s->nodes / 32;
    for (uint32_t *other = finds + s->words; other < finds + s->finders * s->words; other += s->words)
        for (int64_t w = first; w < end; w++) finds[w] |= other[w], other[w] = 0;
    int count = 0;
    for (int64_t w = first; w < end; w++) {
        uint32_t fresh = finds[w] & ~seen[w];
        seen[w] |= fresh, finds[w] = 0;
        if (!fresh) continue;
        if (w < whole_words) {
            UNROLLED for (int32_t k = 0; k < 4; k++) {
                const int32_t byte = fresh >> 8 * k & 255, node = 32 * w + 8 * k;
                /* These hops are all -1 so far. */
                *(eight_t *)(hops + node) += ((byte & (eight_t){1, 2, 4, 8, 16, 32, 64, 128}) != 0) & (depth + 1);
                *(eight_t *)(nodes + count) = places[byte] + node, count += __builtin_popcount(byte);
            }
        } else {
            for (; fresh; fresh &= fresh - 1) hops[nodes[count++] = 32 * w + __builtin_ctz(fresh)] = depth;
        }
        if (count > BATCH - 32) found->count = count, flush(found), count = 0;
    }
    found->count = count;
}

static void run_items(search_t *s, int64_t worker, int64_t first, int64_t end) {
    found_t found;
    found.search = s, found.is_shared = s->tickets > 1, found.count = 0;
    uint32_t *const finds = s->bitmaps + (1 + worker) * s->words;
    if (s->is_collecting) {
        collect(s, &found, first, end);
    } else if (s->step == DENSE_PUSH || s->step == PULL) {
        for (int64_t known = READ(s->finders); known <= worker;)
            __atomic_compare_exchange_n(&s->finders, &known, worker + 1, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
        if (s->step == DENSE_PUSH) push_masks(s, finds, first, end);
        else for (; first < end; first += BATCH / 32) pull(s, finds, first, first + BATCH / 32 < end ? first + BATCH / 32 : end);
    } else if (s->step == PUSH && s->tickets == 1) {
        push_alone(s);
    } else if (s->step == PUSH) {
        for (const int32_t *node = s->queue + s->first + first; node < s->queue + s->first + end; node++)
            for (int64_t j = s->offsets[*node], stop = s->offsets[*node + 1]; j < stop; j++)
                visit(&found, s->hops, s->neighbours[j], s->level + 1);
    } else {
        for (int64_t i = first; i < end; i++) test_slices(s, &found, s->step == DENSE_SLICES ? i : s->groups[i]);
    }
    if (found.count) flush(&found);
}

/* Brings the bitmap of nodes seen up to date with the queue. The bits past the last node are set. */
static void mark_seen(search_t *s) {
    if (!s->marked) {
        memset(s->bitmaps, 0, s->nodes / 32 * 4), memset(s->bitmaps + s->nodes / 32, -1, 4 * (s->words - s->nodes / 32));
        s->bitmaps[s->nodes / 32] <<= s->nodes % 32;
    }
    for (; s->marked < s->last; s->marked++) s->bitmaps[s->queue[s->marked] / 32] |= 1u << s->queue[s->marked] % 32;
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
    s->step = PUSH, s->items = count;
    if (s->fours) {
        s->load = count * s->edges / s->nodes;
        return;
    }
    int64_t leaving = 0;
    for (int64_t i = s->first, stride = 1 + count / SAMPLE; i < s->last; i += stride)
        leaving += 4 * stride * (s->out_offsets[s->queue[i] + 1] - s->out_offsets[s->queue[i]]);
    /* Costs are in masks pushed. A node not yet reached looks at masks until one touches the frontier. */
    const int64_t left = 4ll * s->out_offsets[s->nodes] - s->explored, unexplored = left > leaving ? left : leaving;
    const int64_t unreached = s->nodes - s->last;
    const double tries = (double)unreached * unexplored / (leaving + 1);
    const int64_t pushing = leaving + 4 * count, pulling = 3 * unreached + (tries < unexplored - leaving ? tries : unexplored - leaving);
    s->explored += leaving, s->load = pushing / MASKS_PER_EDGE;
    if (2 * pushing < s->words) return;
    mark_seen(s);
    s->step = pulling < pushing ? PULL : DENSE_PUSH, s->finders = 1;
    if (s->step == PULL) s->items = s->words, s->load = pulling / MASKS_PER_EDGE;
}

static void offer_tickets(search_t *s, int is_shared, int64_t load) {
    s->tickets = !is_shared || load < SHARED_LOAD ? 1 : load / TICKET_LOAD < s->items ? load / TICKET_LOAD : s->items;
    s->unfinished = s->tickets;
    WRITE(s->unclaimed, s->tickets);
}

static int64_t ask_if_needed(search_t *s) {
    int64_t *const box = s->board;
    s->low_levels = s->load < READ(box[SHRINK_BELOW]) ? s->low_levels + 1 : 0;
    if (s->load <= READ(box[GROW_ABOVE]) && s->low_levels < PATIENCE) return 0;
    WRITE(box[LOAD], s->load), ADD(box[REQUESTS], 1), s->low_levels = 0;
    return 1;
}

/* Closes the level, if there was one, and opens the next. A step into bitmaps first has its finds collected. Only one
 * worker is ever here. */
static void advance(search_t *s) {
    if (s->is_collecting) {
        s->is_collecting = 0, s->marked = s->end;
    } else if (s->step == DENSE_PUSH || s->step == PULL) {
        s->is_collecting = 1, s->items = s->words;
        offer_tickets(s, s->finders > 1, s->load / 4);
        return;
    }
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
    offer_tickets(s, ask_if_needed(s) || READ(s->board[GRANTED]) > 1, s->load);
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
            run_items(s, worker, s->items * ticket / s->tickets, s->items * (ticket + 1) / s->tickets);
            if (ADD(s->unfinished, -1) == 1) advance(s);
            idle = 0;
        } else if (++idle > 20000) {
            worker ? nanosleep(&(struct timespec){0, 50000}, 0) : sched_yield();
        }
    }
    return 1;
}
