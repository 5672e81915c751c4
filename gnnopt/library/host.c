/* Runs a library's variants. `printing.py` defines them, and their arguments, constants and symbols. */

static int take_arrays(const array_t *arrays, int64_t count, const char *const *names, tensor_t *tensors, char *message) {
    for (int64_t i = 0; i < count; i++) {
        tensor_t *const x = tensors + i;
        *x = (tensor_t){0, (char *)arrays[i].data, arrays[i].type, arrays[i].rank, {0}, {0}};
        for (int64_t axis = x->rank - 1, stride = 1; axis >= 0; axis--) {
            const int64_t size = x->size[axis] = arrays[i].size[axis];
            x->stride[axis] = stride;
            if (size < 0 || __builtin_mul_overflow(stride, size ? size : 1, &stride) || stride >> 56)
                return snprintf(message, MESSAGE_BYTES, "%s has a size of %lld", names[i], (long long)size), BAD_SIZE;
        }
        if (!x->data && numbers(x)) return snprintf(message, MESSAGE_BYTES, "%s is null", names[i]), BAD_SIZE;
    }
    return DONE;
}

static int give_results(tensor_t *tensors, array_t *results, int64_t threads, char *message) {
    int failure = DONE;
    for (int64_t i = 0; i < RESULTS; i++) {
        tensor_t into = tensors[i];
        for (int64_t axis = 0; axis < into.rank; axis++) into.stride[axis] = span(&into, axis + 1, into.rank), results[i].size[axis] = into.size[axis];
        if ((results[i].data = into.data = malloc(numbers(&into) * item_bytes[into.type] + 1))) transfer(threads, into, tensors[i]);
        else failure = NO_MEMORY;
        release(tensors + i);
    }
    for (int64_t i = 0; failure && i < RESULTS; i++) free((void *)results[i].data);
    if (failure) strcpy(message, "a result could not be allocated");
    return failure;
}

int gnnopt_call(const array_t *arguments, array_t *results, int64_t threads, char *message) {
    tensor_t *const inputs = malloc((ARGUMENTS + CONSTANTS + RESULTS) * sizeof(tensor_t)), *outputs;
    if (!inputs) return strcpy(message, "no memory could be allocated"), NO_MEMORY;
    int failure = take_arrays(arguments, ARGUMENTS, argument_names, inputs, message);
    if (!failure) {
        take_arrays(constants, CONSTANTS, 0, inputs + ARGUMENTS, message);
        outputs = inputs + ARGUMENTS + CONSTANTS, failure = UNSUITED;
        for (int i = 0; i < VARIANTS && failure == UNSUITED; i++) failure = run_program(programs[i], symbols[i], threads, inputs, outputs, message);
        failure = failure == UNSUITED ? CHECK_FAILED : failure ? failure : give_results(outputs, results, threads, message);
    }
    free(inputs);
    return failure;
}
