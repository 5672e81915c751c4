/* Steps that compute: pointwise formulas, reductions and products. */

enum { BLOCK = 512 };

/* Each instruction is a function and the registers of three operands. Its result is the next register. */
typedef void evaluate_t(const int64_t *code, int64_t instructions, void *const *registers, int64_t first, int64_t count);

#define INTEGERS(name, expression)                                                  \
    case FUNCTION_##name:                                                           \
        _Pragma("omp simd") for (int64_t i = 0; i < count; i++) {                   \
            const int64_t a = as[i], b = bs[i];                                     \
            y[i] = ((void)b, expression);                                           \
        }                                                                           \
        break

/* Sums wrap round, and a division by zero is refused before it comes here. */
static void evaluate_integers(const int64_t *code, int64_t instructions, void *const *registers, int64_t first, int64_t count) {
    for (int64_t k = 0; k < instructions; k++, code += 4) {
        const int64_t *const as = registers[code[1]], *const bs = registers[code[2]], *const cs = registers[code[3]];
        int64_t *const y = registers[first + k];
        switch (code[0]) {
            INTEGERS(add, (uint64_t)a + b);
            INTEGERS(sub, (uint64_t)a - b);
            INTEGERS(mul, (uint64_t)a * b);
            INTEGERS(div, b == -1 || !b ? -(uint64_t)a : (uint64_t)(a / b - (a % b && (a < 0) != (b < 0))));
            INTEGERS(gt, a > b);
            INTEGERS(ge, a >= b);
            INTEGERS(eq, a == b);
            INTEGERS(ne, a != b);
            INTEGERS(and, a & b);
            INTEGERS(or, a | b);
            INTEGERS(xor, a ^ b);
            INTEGERS(where, cs[i] ^ ((b ^ cs[i]) & -(int64_t)(a != 0)));
        }
    }
}

static void load_block(char *to, int64_t type, const tensor_t *x, int64_t first, int64_t count) {
    const int64_t last = x->rank - 1;
    walk_t walk;
    for (start_walk(&walk, x, first); count; next_run(&walk, x)) {
        const int64_t run = least(x->size[last] - walk.index[last], count);
        convert(to, type, 1, x->data + walk.offset * item_bytes[x->type], x->type, x->stride[last], run);
        to += run * item_bytes[type], count -= run;
    }
}

JOB(map_parts,
    machine_t *m; const tensor_t *given; const int64_t *outputs, *code; evaluate_t *evaluate; char *memory;
    int64_t type, bytes, operands, results, constants, instructions, computed, count, block, blocks, parts, room;) {
    machine_t *const m = j.m;
    FOR_OWN(part, j.parts) {
        char *const own = j.memory + part * j.room;
        void *registers[j.computed + j.instructions];
        for (int64_t i = 0; i < j.computed + j.instructions; i++) registers[i] = own + i * j.block * j.bytes;
        for (int64_t i = 0; i < j.constants; i++) convert(registers[j.operands + i], j.type, 1, (const char *)&ATTRIBUTE(3 + i), j.type, 0, j.block);
        for (int64_t start = j.blocks * part / j.parts, b = start; b < j.blocks * (part + 1) / j.parts; b++) {
            const int64_t first = b * j.block, length = least(j.block, j.count - first), spare = -length & 15;
            for (int64_t i = 0; i < j.operands; i++) {
                const tensor_t *const x = j.given + i;
                const int repeats = !x->stride[0] && x->rank <= 2 && (x->rank == 1 || j.block % x->size[1] == 0);
                const int is_ready = x->rank == 1 && x->stride[0] == 1 && x->type == j.type && !spare;
                registers[i] = is_ready ? x->data + first * j.bytes : own + i * j.block * j.bytes;
                if (is_ready || (repeats && b > start)) continue;
                load_block(registers[i], j.type, x, first, length);
                memset((char *)registers[i] + length * j.bytes, 0, spare * j.bytes);
            }
            for (int64_t i = 0, r; i < j.results; i++)
                if ((r = j.outputs[2 * i + 1]) >= j.computed && j.outputs[2 * i] == j.type)
                    registers[r] = spare ? own + r * j.block * j.bytes : RESULT(i)->data + first * j.bytes;
            j.evaluate(j.code, j.instructions, registers, j.computed, length);
            for (int64_t i = 0; i < j.results; i++) {
                char *const into = RESULT(i)->data + first * item_bytes[j.outputs[2 * i]];
                if (registers[j.outputs[2 * i + 1]] != into) convert(into, j.outputs[2 * i], 1, registers[j.outputs[2 * i + 1]], j.type, 1, length);
            }
        }
    }
}

/* A formula of broadcast operands, computed a block at a time in one type. A truth is zero or one.
 * Attributes: that type; its `evaluate_t`; the number of constants, and each; each result's type and register; the code. */
STEP(map) {
    const int64_t type = ATTRIBUTE(0), bytes = item_bytes[type], operands = m->num_operands, results = m->num_results;
    const int64_t constants = ATTRIBUTE(2), *const outputs = &ATTRIBUTE(3 + constants), *const code = outputs + 2 * results;
    const int64_t instructions = (m->attributes + m->num_attributes - code) / 4, computed = operands + constants;
    evaluate_t *const evaluate = type == INT64 ? evaluate_integers : (evaluate_t *)SYMBOL(1);
    int64_t rank = 0, size[MAX_RANK] = {1, 1, 1, 1, 1, 1, 1, 1};
    for (int64_t i = 0; i < operands; i++) rank = OPERAND(i)->rank > rank ? OPERAND(i)->rank : rank;
    for (int64_t i = 0; i < operands; i++)
        for (int64_t j = 0; j < OPERAND(i)->rank; j++)
            if (OPERAND(i)->size[j] != 1) size[rank - OPERAND(i)->rank + j] = OPERAND(i)->size[j];
    for (int64_t i = 0; i < results; i++) allocate(m, RESULT(i), outputs[2 * i], rank, size);
    tensor_t given[operands + 1];
    for (int64_t i = 0; i < operands; i++) given[i] = broadcast(m, OPERAND(i), rank, size), coalesce(given + i, given + i);
    const int64_t count = numbers(RESULT(0));
    if (!count) return;
    /* A block of whole rows loads a row that repeats only once. */
    int64_t unit = rank ? size[rank - 1] : 1;
    while (unit % 16) unit *= 2;
    const int64_t block = least(unit > BLOCK ? BLOCK : BLOCK / unit * unit, (count + 15) / 16 * 16), blocks = (count + block - 1) / block;
    const int64_t parts = count * (instructions + 1) >= 2 * THREADED ? m->threads : 1, room = (computed + instructions) * block * bytes;
    char *const memory = vector(m, temporary(m), BOOL, parts * room);
    SHARE(parts, map_parts, m, given, outputs, code, evaluate, memory,
          type, bytes, operands, results, constants, instructions, computed, count, block, blocks, parts, room);
}

enum { COLUMNS = 128 };

/* Reduces the `rows` of `columns` numbers each, which lie `width` apart. Sums of reals are taken in float64. */
#define REDUCER(name, T, Sum)                                                                                     \
    static void name(int64_t how, const T *x, int64_t rows, int64_t columns, int64_t width, T *y) {               \
        if (how != ADD) {                                                                                         \
            for (int64_t r = 0; r < rows; r++)                                                                    \
                for (int64_t c = 0; c < columns; c++) {                                                           \
                    const T a = x[r * width + c];                                                                 \
                    y[c] = !r || a != a || (how == MAX ? a > y[c] : a < y[c]) ? a : y[c];                         \
                }                                                                                                 \
        } else if (width == 1) {                                                                                  \
            Sum sum = 0;                                                                                          \
            _Pragma("omp simd reduction(+ : sum)") for (int64_t r = 0; r < rows; r++) sum += x[r];                \
            *y = sum;                                                                                             \
        } else {                                                                                                  \
            Sum sums[COLUMNS];                                                                                    \
            memset(sums, 0, columns * sizeof *sums);                                                              \
            int64_t r = 0;                                                                                        \
            for (; r + 4 <= rows; r += 4, x += 4 * width)                                                         \
                _Pragma("omp simd") for (int64_t c = 0; c < columns; c++)                                         \
                    sums[c] += ((Sum)x[c] + x[width + c]) + ((Sum)x[2 * width + c] + x[3 * width + c]);           \
            for (; r < rows; r++, x += width)                                                                     \
                for (int64_t c = 0; c < columns; c++) sums[c] += x[c];                                            \
            for (int64_t c = 0; c < columns; c++) y[c] = sums[c];                                                 \
        }                                                                                                         \
    }
REDUCER(reduce_integers, int64_t, uint64_t)
REDUCER(reduce_floats, float, double)
REDUCER(reduce_doubles, double, double)

JOB(reduce_strips, const tensor_t *x; char *y; int64_t how, rows, width, strips, tasks;) {
    FOR_OWN(task, j.tasks) {
        const int64_t outer = j.strips == 1 ? task : task / j.strips, left = (task - outer * j.strips) * COLUMNS;
        const int64_t columns = least(COLUMNS, j.width - left), from = outer * j.rows * j.width + left, to = outer * j.width + left;
        if (j.x->type == FLOAT32) reduce_floats(j.how, (const float *)j.x->data + from, j.rows, columns, j.width, (float *)j.y + to);
        else if (j.x->type == FLOAT64) reduce_doubles(j.how, (const double *)j.x->data + from, j.rows, columns, j.width, (double *)j.y + to);
        else reduce_integers(j.how, (const int64_t *)j.x->data + from, j.rows, columns, j.width, (int64_t *)j.y + to);
    }
}

/* Over the axes whose bits are set, which keep a size of one. */
static void reduce(machine_t *m, int64_t how, int64_t axes) {
    const tensor_t *x = OPERAND(0);
    int64_t size[MAX_RANK], first = x->rank, end = 0, rows = 1;
    for (int64_t i = 0; i < x->rank; i++) {
        if ((size[i] = x->size[i]) != 1 && axes >> i & 1) rows *= size[i], size[i] = 1, first = least(first, i), end = i + 1;
    }
    if (rows == 1) return (void)share(RESULT(0), x);
    if (!rows && how != ADD) FAIL(BAD_SIZE, "an extreme is taken of no numbers");
    char *const y = allocate(m, RESULT(0), x->type, x->rank, size);
    int64_t width = span(x, end, x->rank), place = 0;
    tensor_t moved = *x;
    if (span(x, first, end) != rows) {
        for (int is_reduced = 0; is_reduced < 2; is_reduced++)
            for (int64_t i = 0; i < x->rank; i++)
                if ((axes >> i & 1) == is_reduced) moved.size[place] = x->size[i], moved.stride[place++] = x->stride[i];
        width = 1;
    }
    x = contiguous(m, &moved);
    const int64_t strips = (width + COLUMNS - 1) / COLUMNS, tasks = width ? numbers(RESULT(0)) / width * strips : 0;
    SHARE(tasks > 1 && numbers(x) >= THREADED ? m->threads : 1, reduce_strips, x, y, how, rows, width, strips, tasks);
}

STEP(reduce) { reduce(m, ATTRIBUTE(0), ATTRIBUTE(1)); }

/* The reverse of broadcasting from the shape in operand 1. */
STEP(sum_to) {
    const int64_t rank = OPERAND(1)->size[0], *const size = (const int64_t *)OPERAND(1)->data, extra = OPERAND(0)->rank - rank;
    int64_t axes = (1 << extra) - 1;
    for (int64_t i = 0; i < rank; i++) axes |= (size[i] == 1) << (extra + i);
    reduce(m, ADD, axes);
    tensor_t *const y = RESULT(0);
    for (int64_t i = 0; i < (y->rank = rank); i++) y->size[i] = y->size[extra + i], y->stride[i] = y->stride[extra + i];
}

#define RUNNING(T, Sum)                                                          \
    for (int64_t i = 0; i < count; i += length) {                                \
        Sum sum = 0;                                                             \
        for (T *x = (T *)y->data + i; x < (T *)y->data + i + length; x++) *x = sum += *x; \
    }

/* Along the last axis. */
STEP(cumsum) {
    const tensor_t *const y = writable(m);
    const int64_t count = numbers(y), length = y->size[y->rank - 1];
    if (y->type == FLOAT32) RUNNING(float, double)
    else if (y->type == FLOAT64) RUNNING(double, double)
    else RUNNING(int64_t, uint64_t)
}

/* Those of dense.c. */
typedef int product_t(int64_t threads, int64_t storage, int64_t depth, int64_t width, int64_t rows, int64_t depth_stride,
                      int64_t width_stride, const void *x, const void *matrix, const void *bias, const void *addend, void *y);
typedef int transposed_t(int64_t threads, int64_t storage, int64_t depth, int64_t width, int64_t rows, int64_t depth_stride,
                         int64_t width_stride, const void *x, const void *y, void *matrix, void *bias);

#define SMALL_PRODUCT(T)                                                                                         \
    for (int64_t r = 0; r < rows; r++)                                                                           \
        for (int64_t c = 0; c < width; c++) {                                                                    \
            T sum = 0;                                                                                           \
            for (int64_t p = 0; p < depth; p++) sum += ((const T *)x)[r * depth + p] * ((const T *)w)[p * of_b[0] + c * of_b[1]]; \
            ((T *)into)[r * width + c] = sum;                                                                    \
        }

JOB(multiply_stack,
    const tensor_t *a, *b; const char *added; char *y; product_t *multiply; int64_t is_bias, threads; int *failed;) {
    const int64_t last = j.a->rank - 1, rows = j.a->size[last - 1], depth = j.a->size[last], width = j.b->size[last];
    const int64_t stack = last == 2 ? j.a->size[0] : 1, bytes = item_bytes[j.a->type], *const of_b = j.b->stride + last - 1;
    FOR_OWN(i, stack) {
        const char *const x = j.a->data + i * rows * depth * bytes, *const w = j.b->data + i * j.b->stride[0] * bytes;
        char *const into = j.y + i * rows * width * bytes;
        if (j.added || rows * depth * width > 256) {
            if (j.multiply(stack > 1 ? 1 : j.threads, 0, depth, width, rows, of_b[0], of_b[1], x, w,
                          j.is_bias ? j.added : 0, j.is_bias ? 0 : j.added, into)) RAISE_FLAG(j.failed);
        } else if (j.a->type == FLOAT32) SMALL_PRODUCT(float)
        else SMALL_PRODUCT(double)
    }
}

/* Of two matrices or two stacks of them. A single pair may have a third operand to add. Attributes: the routines above. */
STEP(product) {
    tensor_t a = *OPERAND(0), b = *OPERAND(1);
    const int64_t last = a.rank - 1, rows = a.size[last - 1], depth = a.size[last], width = b.size[last], bytes = item_bytes[a.type];
    const int64_t stack = a.rank == 3 ? a.size[0] : 1;
    EXPECT_SIZE(b.size[last - 1], depth), EXPECT_SIZE(b.rank == 3 ? b.size[0] : 1, stack);
    char *const y = allocate(m, RESULT(0), a.type, a.rank, (const int64_t[]){stack, rows, width} + 3 - a.rank);
    const tensor_t start = m->num_operands == 3 ? broadcast(m, OPERAND(2), 2, RESULT(0)->size) : (tensor_t){0};
    const int64_t threads = (double)stack * rows * (depth + 8) * (width + 8) >= 16 * THREADED ? m->threads : 1;
    if (!numbers(RESULT(0))) return;
    if (!depth) return start.rank ? transfer(1, *RESULT(0), start) : (void)memset(y, 0, numbers(RESULT(0)) * bytes);
    int failed = 0;
    if (a.rank == 2 && !start.rank && a.stride[0] == 1 && a.stride[1] == rows && depth > 1) {
        /* A gradient of weights. The wider operand takes the place that dense.c cuts into strips. */
        transposed_t *const transposed = (transposed_t *)SYMBOL(1);
        const char *const other = contiguous(m, &b)->data;
        failed = rows >= width ? transposed(threads, 0, rows, width, depth, width, 1, a.data, other, y, 0)
                               : transposed(threads, 0, width, rows, depth, 1, width, other, a.data, y, 0);
    } else {
        const int is_bias = start.rank && !start.stride[0] && start.stride[1] == 1;
        const char *const added = !start.rank || is_bias ? start.data : contiguous(m, &start)->data;
        a = *contiguous(m, &a);
        SHARE(stack > 1 ? threads : 1, multiply_stack, &a, &b, added, y, (product_t *)SYMBOL(0), is_bias, threads, &failed);
    }
    if (failed) FAIL(NO_MEMORY, "a matrix product could not allocate its working memory");
}
