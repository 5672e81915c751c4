/* What `calls.py` calls. */

/* The next of a call's tensors, whose type and rank are in `kind`. A rank of -1 is a number, given as itself. Any other is
 * given as its address, the bytes from there to the end of its storage, its sizes and its strides. Null if it does not fit. */
static const int64_t *described(const int64_t *words, const int64_t *kind, tensor_t *x) {
    *x = (tensor_t){0, (char *)words, kind[0], 0, {0}, {0}};
    if (kind[1] < 0) return words + 1;
    int64_t extent = 1;
    x->data = (char *)words[0], x->rank = kind[1];
    for (int64_t i = 0; i < x->rank; i++) extent += ((x->size[i] = words[2 + i]) - 1) * (x->stride[i] = words[2 + x->rank + i]);
    return !numbers(x) || (x->data && extent * item_bytes[x->type] <= words[1]) ? words + 2 + 2 * x->rank : 0;
}

/* The first inputs are `kept` from an earlier run, and are given up if `consumes` is set. */
int run(const int64_t *program, const void *const *symbols, const int64_t *kinds, int64_t threads, tensor_t *kept,
        int64_t num_kept, int64_t consumes, const int64_t *words, tensor_t *outputs) {
    tensor_t inputs[program[1] + 1];
    for (int64_t i = num_kept; i < program[1]; i++, kinds += 2)
        if (!(words = described(words, kinds, inputs + i))) return BAD_SIZE;
    for (int64_t i = 0; i < num_kept; i++) share(inputs + i, kept + i);
    if (consumes) release_all(kept, num_kept);
    return run_program(program, symbols, threads, inputs, outputs, (char[MESSAGE_BYTES]){0});
}

/* Copies tensors to contiguous memory of their own shapes, and releases them if `consumes` is set. */
void fetch(int64_t threads, tensor_t *tensors, int64_t count, int64_t consumes, char *const *addresses) {
    for (int64_t i = 0; i < count; i++) {
        tensor_t into = tensors[i];
        into.data = addresses[i];
        for (int64_t axis = 0; axis < into.rank; axis++) into.stride[axis] = span(&into, axis + 1, into.rank);
        transfer(threads, into, tensors[i]);
        if (consumes) release(tensors + i);
    }
}

void forget(tensor_t *tensors, int64_t count) { release_all(tensors, count); }
