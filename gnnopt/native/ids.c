/* Steps that make ids, or move the rows that ids name. Ids are vectors of int64. */

/* Contiguous, and all under `count`. */
static const int64_t *ids_in(machine_t *m, const tensor_t *x, int64_t count) {
    const int64_t *const ids = (const int64_t *)contiguous(m, x)->data, length = x->size[0];
    uint64_t bad = 0;
#pragma omp simd reduction(| : bad)
    for (int64_t i = 0; i < length; i++) bad |= ids[i] | ((uint64_t)count - 1 - ids[i]);
    for (int64_t i = 0; bad >> 63 && i < length; i++)
        if (ids[i] < 0 || ids[i] >= count)
            FAIL(BAD_ID, "the id %lld, at place %lld, is out of range for a size of %lld", (long long)ids[i], (long long)i, (long long)count);
    return ids;
}

STEP(arange) {
    const int64_t count = integer_in(OPERAND(0));
    int64_t *const y = vector(m, RESULT(0), INT64, count);
#pragma omp simd
    for (int64_t i = 0; i < count; i++) y[i] = i;
}

/* Of a vector of truths. */
STEP(nonzero) {
    const uint8_t *const mask = (const uint8_t *)contiguous(m, OPERAND(0))->data;
    int64_t *const y = vector(m, RESULT(0), INT64, OPERAND(0)->size[0] + 1), count = 0;
    for (int64_t i = 0; i < OPERAND(0)->size[0]; i++) y[count] = i, count += mask[i] != 0;
    RESULT(0)->size[0] = count;
}

/* Each place as often as the operand says. */
STEP(repeat) {
    const int64_t *const counts = ids_in(m, OPERAND(0), INT32_MAX);
    int64_t total = 0;
    for (int64_t i = 0; i < OPERAND(0)->size[0]; i++) total += counts[i];
    int64_t *y = vector(m, RESULT(0), INT64, total);
    for (int64_t i = 0; i < OPERAND(0)->size[0]; i++)
        for (int64_t j = 0; j < counts[i]; j++) *y++ = i;
}

JOB(take_rows, const char *x; char *y; const int64_t *ids; int64_t count, bytes;) {
    FOR_OWN(i, j.count) memcpy(j.y + j.bytes * i, j.x + j.bytes * j.ids[i], j.bytes);
}

/* As in `edge_index[:, ids]`, whose result stays transposed too. */
static void take_transposed_ids(machine_t *m, const tensor_t *x) {
    const int64_t *const ids = ids_in(m, OPERAND(1), x->size[0]), count = OPERAND(1)->size[0];
    tensor_t *const result = RESULT(0);
    int64_t *y = allocate(m, result, INT64, 2, (const int64_t[]){count, x->size[1]});
    result->stride[0] = 1, result->stride[1] = count;
    for (int64_t c = 0; c < x->size[1]; c++)
        for (int64_t i = 0; i < count; i++) *y++ = ((const int64_t *)x->data)[c * x->stride[1] + ids[i]];
}

/* Rows of the first operand. */
STEP(take) {
    if (OPERAND(0)->type == INT64 && OPERAND(0)->rank == 2 && OPERAND(0)->stride[0] == 1) return (void)take_transposed_ids(m, OPERAND(0));
    tensor_t x = *contiguous(m, OPERAND(0));
    const int64_t *const ids = ids_in(m, OPERAND(1), x.size[0]), count = x.size[0] = OPERAND(1)->size[0];
    const int64_t bytes = span(&x, 1, x.rank) * item_bytes[x.type];
    char *const y = allocate(m, RESULT(0), x.type, x.rank, x.size);
    if (bytes == 4) for (int64_t i = 0; i < count; i++) memcpy(y + 4 * i, x.data + 4 * ids[i], 4);
    else if (bytes == 8) for (int64_t i = 0; i < count; i++) memcpy(y + 8 * i, x.data + 8 * ids[i], 8);
    else if (bytes) SHARE(count * bytes >= 8 * THREADED ? m->threads : 1, take_rows, x.data, y, ids, count, bytes);
}

#define PUT(T, Sum)                                                                                         \
    for (int64_t i = 0; i < count; i++) {                                                                   \
        T *const to = (T *)y->data + ids[i] * width;                                                        \
        const T *const from = (const T *)rows + i * width;                                                  \
        if (how == ADD && width == 1) *to = (Sum)*to + *from;                                               \
        else if (how == ADD) { _Pragma("omp simd") for (int64_t c = 0; c < width; c++) to[c] = (Sum)to[c] + from[c]; } \
        else for (int64_t c = 0; c < width; c++)                                                            \
            if (how == ASSIGN || from[c] != from[c] || (how == MAX ? from[c] > to[c] : from[c] < to[c])) to[c] = from[c]; \
    }

/* The first operand, with the third's rows merged into it in their order. The attribute says how. */
STEP(put) {
    tensor_t shape = *OPERAND(0);
    const int64_t *const ids = ids_in(m, OPERAND(1), shape.size[0]), count = shape.size[0] = OPERAND(1)->size[0];
    const tensor_t given = broadcast(m, OPERAND(2), shape.rank, shape.size), *const y = writable(m);
    const char *const rows = contiguous(m, &given)->data;
    const int64_t how = ATTRIBUTE(0), width = span(y, 1, y->rank);
    if (y->type == FLOAT32) PUT(float, float)
    else if (y->type == FLOAT64) PUT(double, double)
    else PUT(int64_t, uint64_t)
}

typedef struct {
    uint64_t key;
    int64_t place;
} keyed_t;

/* Keys rise as the numbers do, with NaN last and the two zeros equal. */
static uint64_t key_of(const tensor_t *x, int64_t i) {
    if (x->type == INT64) return ((const uint64_t *)x->data)[i] ^ 1ull << 63;
    const double number = x->type == FLOAT32 ? ((const float *)x->data)[i] : ((const double *)x->data)[i];
    uint64_t bits;
    memcpy(&bits, &(double){number + 0.}, 8);
    return number != number ? -1ull << 1 : bits >> 63 ? -bits : bits | 1ull << 63;
}

/* Of torch's stable C interface. */
typedef struct {
    int32_t (*wrap)(void *data, int64_t rank, const int64_t *size, const int64_t *stride, int64_t offset, int32_t type, int32_t device, int32_t index, void **made);
    int32_t (*sort)(void *x, int64_t axis, int32_t descending, void **values, void **places);
    int32_t (*data_of)(void *x, void **data);
    int32_t (*forget)(void *x);
    int64_t types[FLOAT64 + 1], cpu;
} torch_t;

static int sort_as_torch(const torch_t *torch, const tensor_t *x, int64_t descending, int64_t *y) {
    void *made[3] = {0}, *places;
    const int failed = torch->wrap(x->data, x->rank, x->size, x->stride, 0, torch->types[x->type], torch->cpu, -1, made) ||
                       torch->sort(made[0], -1, descending, made + 1, made + 2) || torch->data_of(made[2], &places);
    if (!failed) memcpy(y, places, 8 * numbers(x));
    for (int i = 0; i < 3; i++)
        if (made[i]) torch->forget(made[i]);
    return failed;
}

/* The places of a sort along the last axis. Attributes: whether it descends, and -1 if it is stable. Any other has a
 * `torch_t`, if the process has torch, since the order of equal numbers is then that library's own affair. */
STEP(sort) {
    const tensor_t *const x = contiguous(m, OPERAND(0));
    const int64_t length = x->size[x->rank - 1], count = numbers(x);
    int64_t *const y = allocate(m, RESULT(0), INT64, x->rank, x->size);
    if (count && ATTRIBUTE(1) >= 0 && SYMBOL(1)) {
        if (sort_as_torch(SYMBOL(1), x, ATTRIBUTE(0), y)) FAIL(NO_MEMORY, "torch could not sort");
        return;
    }
    keyed_t *const memory = vector(m, temporary(m), INT64, 4 * length);
    for (int64_t first = 0; first < count; first += length) {
        keyed_t *items = memory, *spare = memory + length, *swap;
        uint64_t varying = 0, is_sorted = 1;
        for (int64_t i = 0; i < length; i++) {
            items[i] = (keyed_t){key_of(x, first + i) ^ -ATTRIBUTE(0), i};
            varying |= items[i].key ^ items->key, is_sorted &= !i || items[i - 1].key <= items[i].key;
        }
        for (int shift = 0; !is_sorted && shift < 64 && varying >> shift; shift += 8) {
            shift += __builtin_ctzll(varying >> shift);
            int64_t starts[257] = {0};
            for (int64_t i = 0; i < length; i++) starts[(items[i].key >> shift & 255) + 1]++;
            for (int i = 0; i < 256; i++) starts[i + 1] += starts[i];
            for (int64_t i = 0; i < length; i++) spare[starts[items[i].key >> shift & 255]++] = items[i];
            swap = items, items = spare, spare = swap;
        }
        for (int64_t i = 0; i < length; i++) y[first + i] = items[i].place;
    }
}

/* The second operand, if every truth in the first holds. Attributes: the failure and its message. */
STEP(require) {
    const tensor_t *const x = contiguous(m, OPERAND(0));
    if (numbers(x) && memchr(x->data, 0, numbers(x))) FAIL(ATTRIBUTE(0), "%s", (const char *)SYMBOL(1));
    share(RESULT(0), OPERAND(1));
}

/* Those of dropout.c. The first operand and the first result are the generator's state. */
typedef void draw_t(void *generator, int64_t rows, int64_t width, const int64_t *places, int64_t threshold, void *kept);
typedef int64_t draw_seed_t(void *generator);

/* A mask of the shape in operand 1. Attributes: `draw` and its threshold. */
STEP(draw) {
    void *const kept = allocate(m, RESULT(1), BOOL, OPERAND(1)->size[0], (const int64_t *)OPERAND(1)->data);
    ((draw_t *)SYMBOL(0))(writable(m)->data, 1, numbers(RESULT(1)), &(int64_t){0}, ATTRIBUTE(1), kept);
}

STEP(seed) {
    int64_t *const seed = allocate(m, RESULT(1), INT64, 0, 0);
    *seed = ((draw_seed_t *)SYMBOL(0))(writable(m)->data);
}
