/* The loop that runs steps. A program is the numbers of its slots, inputs and outputs; each output's slot; and then its
 * steps, up to a -1. A step is its number, how many operands, results and attributes it has, and those. */

#define ENTRY(name) step_##name,
static void (*const steps[])(machine_t *) = {STEPS(ENTRY)};

static void run_steps(machine_t *m, const int64_t *program, tensor_t *outputs) {
    for (const int64_t *step = program + 3 + program[2]; *step >= 0; step = m->attributes + m->num_attributes) {
        m->num_operands = step[1], m->num_results = step[2], m->num_attributes = step[3];
        m->operands = step + 4, m->results = m->operands + step[1], m->attributes = m->results + step[2];
        steps[*step](m);
        for (const int64_t *x = m->operands; x < m->attributes; x++)
            if (*x & 1) release(m->slots + (*x >> 1));
        while (m->num_temporaries) release(m->temporaries + --m->num_temporaries);
    }
    for (int64_t i = 0; i < program[2]; i++) share(outputs + i, m->slots + program[3 + i]);
}

static void release_all(tensor_t *tensors, int64_t count) {
    for (int64_t i = 0; i < count; i++) release(tensors + i);
}

static __attribute__((noinline)) void try_steps(machine_t *m, const int64_t *program, tensor_t *outputs) {
    if (!setjmp(m->stop)) run_steps(m, program, outputs);
}

/* It takes over the inputs, and the caller releases the outputs. Returns zero, or a failure, with its message. */
static int run_program(const int64_t *program, const void *const *symbols, int64_t threads, tensor_t *inputs, tensor_t *outputs, char *message) {
    machine_t m = {.slots = calloc(program[0] + 1, sizeof(tensor_t)), .threads = threads, .symbols = symbols, .message = message};
    if (!m.slots) return release_all(inputs, program[1]), strcpy(message, "no memory could be allocated"), NO_MEMORY;
    memcpy(m.slots, inputs, program[1] * sizeof(tensor_t));
    try_steps(&m, program, outputs);
    release_all(m.slots, program[0]), release_all(m.temporaries, TEMPORARIES), free(m.slots);
    return m.failure;
}
