/* A machine that runs a list of steps on tensors of any size. `assembly.py` writes the lists and defines the numbers of
 * steps, functions, types and failures.
 *
 * No step changes an operand or trusts a size or an id. One that fails jumps out of the run, which frees all it holds. */
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TEMPORARIES = 8, MESSAGE_BYTES = 256, THREADED = 1 << 15 /* numbers that repay waking a thread */ };

typedef struct {
    int64_t holders, bytes;
} block_t;

typedef struct {
    block_t *block; /* null if the memory is the caller's */
    char *data;
    int64_t type, rank, size[MAX_RANK], stride[MAX_RANK];
} tensor_t;

typedef struct {
    tensor_t *slots, temporaries[TEMPORARIES];
    /* The step. Each operand and result is twice its slot, plus one if nothing reads the slot afterwards. */
    const int64_t *operands, *results, *attributes;
    int64_t num_operands, num_results, num_attributes, num_temporaries, threads;
    const void *const *symbols;
    char *message;
    int failure;
    jmp_buf stop;
} machine_t;

#define OPERAND(i) (m->slots + (m->operands[i] >> 1))
#define RESULT(i) (m->slots + (m->results[i] >> 1))
#define ATTRIBUTE(i) (m->attributes[i])
#define SYMBOL(i) (m->symbols[m->attributes[i]])
#define STEP(name) static void step_##name(machine_t *m)
#define FAIL(code, ...) (snprintf(m->message, MESSAGE_BYTES, __VA_ARGS__), m->failure = code, longjmp(m->stop, 1))
#define EXPECT_SIZE(found, wanted) expect_size(m, found, wanted)

static const int64_t item_bytes[] = {[BOOL] = 1, [INT32] = 4, [INT64] = 8, [FLOAT32] = 4, [FLOAT64] = 8};

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static void expect_size(machine_t *m, int64_t found, int64_t wanted) {
    if (found != wanted) FAIL(BAD_SIZE, "a size is %lld where %lld is needed", (long long)found, (long long)wanted);
}

/* Of the axes from `first` up to `end`. */
static int64_t span(const tensor_t *x, int64_t first, int64_t end) {
    int64_t count = 1;
    for (int64_t i = first; i < end; i++) count *= x->size[i];
    return count;
}

static inline int64_t numbers(const tensor_t *x) { return span(x, 0, x->rank); }
static inline int64_t integer_in(const tensor_t *x) { return *(const int64_t *)x->data; }

static int is_contiguous(const tensor_t *x) {
    for (int64_t i = x->rank - 1, stride = 1; i >= 0; stride *= x->size[i--])
        if (x->size[i] != 1 && x->stride[i] != stride) return !numbers(x);
    return 1;
}

/* It lasts until the step ends. */
static inline tensor_t *temporary(machine_t *m) { return m->temporaries + m->num_temporaries++; }
