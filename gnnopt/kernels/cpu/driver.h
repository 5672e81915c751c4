/* What a kernel and driver.c know of each other. */

typedef struct {
    int64_t threads, rows, ranges, hubs, chunks;
    const int32_t *offsets, *neighbours, *edge_ids, *range_table, *hub_table, *chunk_table;
    const int32_t *order; /* the node at each place in `offsets`; null if they are in their own order */
    const dense_t *dense;
    void *buffer[];
} call_t;

/* A phase from 0 to `sweeps` - 1 runs that sweep on one chunk. Phase `sweeps` finishes a hub. */
enum { WHOLE_ROWS = -1 };

typedef struct {
    int phase;
    int64_t first_row, end_row, first_edge, end_edge;
    real *scratch, *stash, *totals, *partial;
    const real *merged, *packed;
} task_t;

/* Sizes are in numbers. */
typedef struct {
    void (*pack_matrices)(const call_t *call, real *packed);
    void (*run_rows)(const call_t *call, const task_t *task);
    void (*merge_partials)(int sweep, real *into, const real *from);
    int64_t sweeps;      /* passes over a row's edges */
    int64_t scratch;     /* working memory of a thread */
    int64_t packed;      /* matrices that all threads multiply by */
    int64_t stash;       /* values held per edge from one sweep to a later one */
    int64_t partial;     /* accumulators of one chunk of a hub */
    int64_t first_total; /* the buffer of the first sum over all rows */
    const int *totals;   /* their sizes, and then a zero */
    int64_t work;        /* operations on one number, for each row or edge */
} kernel_t;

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
