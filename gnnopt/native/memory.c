/* The machine's memory. Large blocks are kept for the next step, since faulting fresh pages in takes longer than most
 * steps do. A thread that finds the shelf in use goes to malloc, so none ever waits. */

enum { LEAST_SHELVED = 1 << 16, PLACES = 96, MOST_SHELVED = 96 << 20 };

static struct {
    char is_busy;
    int count;
    int64_t bytes;
    block_t *blocks[PLACES]; /* the oldest first */
} shelf;

static int take_shelf(int64_t bytes) { return bytes >= LEAST_SHELVED && !__atomic_test_and_set(&shelf.is_busy, __ATOMIC_ACQUIRE); }
static void leave_shelf(void) { __atomic_clear(&shelf.is_busy, __ATOMIC_RELEASE); }

static block_t *unshelve(int place) {
    block_t *const block = shelf.blocks[place];
    memmove(shelf.blocks + place, shelf.blocks + place + 1, (--shelf.count - place) * sizeof block);
    shelf.bytes -= block->bytes;
    return block;
}

__attribute__((destructor)) static void clear_shelf(void) {
    if (!take_shelf(LEAST_SHELVED)) return;
    while (shelf.count) free(unshelve(0));
    leave_shelf();
}

static block_t *new_block(int64_t bytes) {
    block_t *block = 0;
    if (take_shelf(bytes)) {
        /* The newest that fits is the likeliest to be in the cache. Otherwise one that is just too small makes way. */
        int fit = shelf.count - 1, outgrown = -1;
        for (; fit >= 0 && (shelf.blocks[fit]->bytes < bytes || shelf.blocks[fit]->bytes > bytes + bytes / 2); fit--)
            if (shelf.blocks[fit]->bytes < bytes && shelf.blocks[fit]->bytes > bytes - bytes / 4) outgrown = fit;
        if (fit >= 0) block = unshelve(fit);
        else if (outgrown >= 0) free(unshelve(outgrown));
        leave_shelf();
    }
#ifndef __SANITIZE_ADDRESS__
    if (bytes >= LEAST_SHELVED) bytes += bytes / 16;
#endif
    if (!block && (block = malloc(sizeof(block_t) + 63 + bytes))) block->bytes = bytes;
    if (block) block->holders = 1;
    return block;
}

static char *data_of(block_t *block) { return (char *)(((uintptr_t)(block + 1) + 63) & -64); }

static void drop(block_t *block) {
    if (!block || __atomic_sub_fetch(&block->holders, 1, __ATOMIC_ACQ_REL)) return;
    if (block->bytes > MOST_SHELVED || !take_shelf(block->bytes)) return free(block);
    while (shelf.count == PLACES || shelf.bytes + block->bytes > MOST_SHELVED) free(unshelve(0));
    shelf.blocks[shelf.count++] = block, shelf.bytes += block->bytes;
    leave_shelf();
}

static void release(tensor_t *x) { drop(x->block), x->block = 0; }

static tensor_t *share(tensor_t *y, const tensor_t *x) {
    if (x->block) __atomic_add_fetch(&x->block->holders, 1, __ATOMIC_RELAXED);
    *y = *x;
    return y;
}

/* With contiguous strides. No product of its sizes overflows. */
static void set_shape(machine_t *m, tensor_t *y, int64_t rank, const int64_t *size) {
    y->rank = rank;
    for (int64_t i = rank - 1, stride = 1; i >= 0; i--) {
        y->size[i] = size[i], y->stride[i] = stride;
        if (size[i] < 0) FAIL(BAD_SIZE, "a size is %lld", (long long)size[i]);
        if (__builtin_mul_overflow(stride, size[i] ? size[i] : 1, &stride) || stride >> 56) FAIL(NO_MEMORY, "a tensor is too large");
    }
}

static void *allocate(machine_t *m, tensor_t *y, int64_t type, int64_t rank, const int64_t *size) {
    y->type = type, set_shape(m, y, rank, size);
    const int64_t bytes = numbers(y) * item_bytes[type];
    if (!(y->block = new_block(bytes))) FAIL(NO_MEMORY, "%lld bytes could not be allocated", (long long)bytes);
    return y->data = data_of(y->block);
}

static void *vector(machine_t *m, tensor_t *y, int64_t type, int64_t length) { return allocate(m, y, type, 1, &length); }
