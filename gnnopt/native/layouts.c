/* Steps that view or copy numbers, and compute nothing. */

#define EACH(To, From, expression)                                                    \
    for (int64_t i = 0; i < count; i++) {                                             \
        const From x = ((const From *)from)[i * from_stride];                         \
        ((To *)to)[i * to_stride] = expression;                                       \
    }                                                                                 \
    return
#define FROM_ANY(To, expression)                     \
    switch (from_type) {                             \
    case BOOL: EACH(To, uint8_t, expression);        \
    case INT32: EACH(To, int32_t, expression);       \
    case INT64: EACH(To, int64_t, expression);       \
    case FLOAT32: EACH(To, float, expression);       \
    default: EACH(To, double, expression);           \
    }
#define IN_VECTORS(To, From, expression)                           \
    {                                                              \
        _Pragma("omp simd") for (int64_t i = 0; i < count; i++) {  \
            const From x = ((const From *)from)[i];                \
            ((To *)to)[i] = expression;                            \
        }                                                          \
        return;                                                    \
    }
#define FILL(T)                                                          \
    {                                                                    \
        const T x = *(const T *)from;                                    \
        _Pragma("omp simd") for (int64_t i = 0; i < count; i++) ((T *)to)[i] = x; \
        return;                                                          \
    }

static void convert(char *to, int64_t to_type, int64_t to_stride, const char *from, int64_t from_type, int64_t from_stride, int64_t count) {
    if (to_type == from_type && to_stride == 1) {
        if (from_stride == 1) return (void)memcpy(to, from, count * item_bytes[to_type]);
        if (!from_stride && item_bytes[to_type] == 4) FILL(int32_t)
        if (!from_stride && item_bytes[to_type] == 8) FILL(int64_t)
    }
    if (to_stride == 1 && from_stride == 1) {
        if (to_type == FLOAT32 && from_type == BOOL) IN_VECTORS(float, uint8_t, x)
        if (to_type == INT64 && from_type == BOOL) IN_VECTORS(int64_t, uint8_t, x)
        if (to_type == INT64 && from_type == INT32) IN_VECTORS(int64_t, int32_t, x)
        if (to_type == BOOL && from_type == INT64) IN_VECTORS(uint8_t, int64_t, x != 0)
    }
    switch (to_type) {
    case BOOL: FROM_ANY(uint8_t, x != 0)
    case INT32: FROM_ANY(int32_t, x)
    case INT64: FROM_ANY(int64_t, x)
    case FLOAT32: FROM_ANY(float, x)
    default: FROM_ANY(double, x)
    }
}

/* The same numbers on as few axes as both tensors allow, but at least one. They have one shape. */
static void coalesce(tensor_t *a, tensor_t *b) {
    int64_t rank = 0;
    for (int64_t i = 0; i < a->rank; i++) {
        const int64_t size = a->size[i], of_a = a->stride[i], of_b = b->stride[i];
        if (size == 1) continue;
        const int joins = rank && a->stride[rank - 1] == size * of_a && b->stride[rank - 1] == size * of_b;
        rank += !joins;
        a->size[rank - 1] = b->size[rank - 1] = joins ? a->size[rank - 1] * size : size;
        a->stride[rank - 1] = of_a, b->stride[rank - 1] = of_b;
    }
    if (!rank) a->size[0] = b->size[0] = 1, a->stride[0] = b->stride[0] = 0;
    a->rank = b->rank = rank ? rank : 1;
}

/* Walks a tensor in runs along its last axis. */
typedef struct {
    int64_t index[MAX_RANK], offset;
} walk_t;

static inline void start_walk(walk_t *walk, const tensor_t *x, int64_t first) {
    walk->offset = 0;
    for (int64_t i = x->rank - 1; i >= 0; first /= x->size[i--]) walk->offset += (walk->index[i] = first % x->size[i]) * x->stride[i];
}

static inline void next_run(walk_t *walk, const tensor_t *x) {
    for (int64_t i = x->rank - 1; i > 0; i--) {
        walk->offset += x->stride[i - 1] - walk->index[i] * x->stride[i], walk->index[i] = 0;
        if (++walk->index[i - 1] < x->size[i - 1]) return;
    }
}

JOB(transfer_parts, const tensor_t *to, *from; int64_t count, parts;) {
    const int64_t last = j.to->rank - 1;
    FOR_OWN(part, j.parts) {
        int64_t done = j.count * part / j.parts;
        walk_t a, b;
        start_walk(&a, j.to, done), start_walk(&b, j.from, done);
        for (const int64_t end = j.count * (part + 1) / j.parts; done < end; next_run(&a, j.to), next_run(&b, j.from)) {
            const int64_t run = least(j.to->size[last] - a.index[last], end - done);
            convert(j.to->data + a.offset * item_bytes[j.to->type], j.to->type, j.to->stride[last],
                    j.from->data + b.offset * item_bytes[j.from->type], j.from->type, j.from->stride[last], run);
            done += run;
        }
    }
}

/* Between tensors of one shape. */
static void transfer(int64_t threads, tensor_t to, tensor_t from) {
    const int64_t count = numbers(&to);
    if (!count) return;
    coalesce(&to, &from);
    const int64_t parts = count >= 8 * THREADED ? threads : 1;
    SHARE(parts, transfer_parts, &to, &from, count, parts);
}

static tensor_t *copied(machine_t *m, tensor_t *y, const tensor_t *x) {
    allocate(m, y, x->type, x->rank, x->size);
    transfer(m->threads, *y, *x);
    return y;
}

static const tensor_t *contiguous(machine_t *m, const tensor_t *x) { return is_contiguous(x) ? x : copied(m, temporary(m), x); }

/* The first operand as a result that may be written. It keeps its memory if nothing else can see that. */
static tensor_t *writable(machine_t *m) {
    const tensor_t *const x = OPERAND(0);
    int is_free = m->operands[0] & 1 && x->block && __atomic_load_n(&x->block->holders, __ATOMIC_ACQUIRE) == 1 && is_contiguous(x);
    for (int64_t i = 1; i < m->num_operands; i++) is_free &= OPERAND(i) != x;
    return is_free ? share(RESULT(0), x) : copied(m, RESULT(0), x);
}

/* A view, which holds nothing. A size of -1 stays as it is. */
static tensor_t broadcast(machine_t *m, const tensor_t *x, int64_t rank, const int64_t *size) {
    tensor_t y = *x;
    y.rank = rank;
    for (int64_t i = 0, j = x->rank - rank; i < rank; i++, j++) {
        const int64_t own = j < 0 ? 1 : x->size[j];
        y.size[i] = size[i] == -1 ? own : size[i], y.stride[i] = own == 1 ? 0 : x->stride[j];
        if (own != 1) EXPECT_SIZE(own, y.size[i]);
    }
    return y;
}

/* Attributes: the type, the rank, which is zero or one, and the numbers. */
STEP(constant) { *RESULT(0) = (tensor_t){0, (char *)&ATTRIBUTE(2), ATTRIBUTE(0), ATTRIBUTE(1), {m->num_attributes - 2}, {1}}; }
STEP(size) { *(int64_t *)allocate(m, RESULT(0), INT64, 0, 0) = OPERAND(0)->size[ATTRIBUTE(0)]; }
STEP(shape) { memcpy(vector(m, RESULT(0), INT64, OPERAND(0)->rank), OPERAND(0)->size, 8 * OPERAND(0)->rank); }

STEP(pack) {
    int64_t *const sizes = vector(m, RESULT(0), INT64, m->num_operands);
    for (int64_t i = 0; i < m->num_operands; i++) sizes[i] = integer_in(OPERAND(i));
}

STEP(expand) {
    tensor_t y = broadcast(m, OPERAND(0), OPERAND(1)->size[0], (const int64_t *)OPERAND(1)->data), checked;
    set_shape(m, &checked, y.rank, y.size);
    share(RESULT(0), &y);
}

STEP(reshape) {
    const int64_t rank = OPERAND(1)->size[0], count = numbers(OPERAND(0));
    int64_t size[MAX_RANK] = {0}, open = -1;
    for (int64_t i = 0; i < rank; i++)
        if ((size[i] = ((const int64_t *)OPERAND(1)->data)[i]) == -1 && open < 0) size[open = i] = 1;
    tensor_t y = *OPERAND(0);
    set_shape(m, &y, rank, size);
    if (open >= 0 && numbers(&y)) size[open] = count / numbers(&y), set_shape(m, &y, rank, size);
    EXPECT_SIZE(numbers(&y), count);
    /* Only axes of one number may come and go in a tensor that is not contiguous. */
    const tensor_t *x = OPERAND(0);
    int is_view = 1;
    for (int64_t i = 0, j = 0; i < rank && is_view && !is_contiguous(x); i++) {
        if (size[i] == 1) continue;
        while (x->size[j] == 1) j++;
        is_view = x->size[j] == size[i], y.stride[i] = x->stride[j++];
    }
    if (!is_view) y = *contiguous(m, x), set_shape(m, &y, rank, size);
    share(RESULT(0), &y);
}

/* Attributes: the axes in their new order, with -1 for a new one. One that is left out must have a single number. */
STEP(arrange) {
    const tensor_t *const x = OPERAND(0);
    tensor_t *const y = share(RESULT(0), x);
    int64_t kept = 0;
    for (int64_t i = 0; i < (y->rank = m->num_attributes); i++) {
        const int64_t axis = ATTRIBUTE(i);
        y->size[i] = axis < 0 ? 1 : x->size[axis], y->stride[i] = axis < 0 ? 0 : x->stride[axis], kept |= axis < 0 ? 0 : 1 << axis;
    }
    for (int64_t i = 0; i < x->rank; i++)
        if (!(kept >> i & 1)) EXPECT_SIZE(x->size[i], 1);
}

static int64_t clipped(int64_t bound, int64_t size) { return bound >= 0 ? least(bound, size) : bound < -size ? 0 : bound + size; }

/* Operands 1 and 2 are the bounds. Attributes: the axis and the stride, which is zero for one item that must exist. */
static tensor_t sliced(machine_t *m, tensor_t x) {
    const int64_t axis = ATTRIBUTE(0), step = ATTRIBUTE(1), size = x.size[axis], given = integer_in(OPERAND(1));
    const int64_t start = clipped(given, size), end = clipped(integer_in(OPERAND(2)), size);
    if (!step && (given < -size || given >= size)) FAIL(BAD_ID, "the index %lld is out of range for a size of %lld", (long long)given, (long long)size);
    x.size[axis] = !step ? 1 : end > start ? (end - start - 1) / step + 1 : 0;
    if (numbers(&x)) x.data += start * x.stride[axis] * item_bytes[x.type];
    if (x.size[axis] > 1) x.stride[axis] *= step;
    return x;
}

STEP(slice) {
    const tensor_t y = sliced(m, *OPERAND(0));
    share(RESULT(0), &y);
}

STEP(paste) {
    const tensor_t part = sliced(m, *writable(m));
    transfer(m->threads, part, broadcast(m, OPERAND(3), part.rank, part.size));
}

STEP(cat) {
    const int64_t axis = ATTRIBUTE(0);
    tensor_t part = *OPERAND(0);
    for (int64_t i = 1; i < m->num_operands; i++) part.size[axis] += OPERAND(i)->size[axis];
    allocate(m, RESULT(0), part.type, part.rank, part.size);
    part = *RESULT(0);
    for (int64_t i = 0; i < m->num_operands; i++) {
        part.size[axis] = OPERAND(i)->size[axis];
        for (int64_t j = 0; j < part.rank; j++) EXPECT_SIZE(OPERAND(i)->size[j], part.size[j]);
        transfer(m->threads, part, *OPERAND(i));
        if (numbers(&part)) part.data += part.size[axis] * part.stride[axis] * item_bytes[part.type];
    }
}

/* In memory that the caller cannot change. */
STEP(keep) { OPERAND(0)->block ? share(RESULT(0), OPERAND(0)) : copied(m, RESULT(0), OPERAND(0)); }
