/* Random graphs, some of them faulty, and then each allocation failing in turn. Prints how often each code came. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static long allocations_left = -1;
void *__real_malloc(size_t), *__real_calloc(size_t, size_t), *__real_aligned_alloc(size_t, size_t);
void *__wrap_malloc(size_t n) { return allocations_left-- ? __real_malloc(n) : 0; }
void *__wrap_calloc(size_t a, size_t b) { return allocations_left-- ? __real_calloc(a, b) : 0; }
void *__wrap_aligned_alloc(size_t a, size_t n) { return allocations_left-- ? __real_aligned_alloc(a, n) : 0; }

static int call(int nodes, int edges, int fault, long allocations) {
    float *x = malloc(nodes * 4 * sizeof *x);
    int64_t *index = malloc(2 * edges * sizeof *index), *batch = malloc(nodes * sizeof *batch);
    const int64_t wild[] = {-1, nodes, -nodes - 1, 1ll << 32, INT64_MAX, INT64_MIN};
    for (int i = 0; i < 4 * nodes; i++) x[i] = rand() % 200 / 100.f - 1;
    for (int i = 0; i < 2 * edges; i++) index[i] = nodes && rand() % 3 ? rand() % nodes : 0;
    for (int i = 0; i < nodes; i++) batch[i] = i * 3 / nodes;
    model_inputs inputs = {.x = x, .x_count = nodes, .edge_index = index, .edge_index_count = edges, .batch = batch, .batch_count = nodes};
    if (fault == 1 && edges) index[rand() % (2 * edges)] = wild[rand() % 6];
    if (fault == 2 && nodes) batch[rand() % nodes] = wild[rand() % 3 + 3 * (rand() % 2) * (nodes > 1)] / (rand() % 2 ? 1 : -1 - (1ll << 20));
    if (fault == 3) inputs.batch_count -= 1 + rand() % 3;
    if (fault == 4) inputs.edge_index_count = rand() % 2 ? -1 : INT64_MAX;
    if (fault == 5) inputs.x = 0;
    if (fault == 6 && nodes) x[rand() % (4 * nodes)] = 0.f / (rand() % 1);
    model_outputs outputs;
    char message[MODEL_MESSAGE_BYTES];
    allocations_left = allocations;
    const int code = model_run(&inputs, &outputs, 1, message);
    allocations_left = -1;
    if (!code != !*message || (code && outputs.output)) abort();
    model_free(&outputs), free(x), free(index), free(batch);
    return code;
}

int main(void) {
    int codes[5] = {0};
    for (int i = 0; i < 700; i++) codes[call(rand() % (i % 3 ? 40 : 3), i % 50 ? rand() % (i % 5 ? 200 : 3) : 5000, i % 11, -1)]++;
    for (long allocations = 0; srand(1), call(20, 60, 0, allocations) == MODEL_NO_MEMORY; allocations++) codes[MODEL_NO_MEMORY]++;
    for (int i = 0; i < 5; i++) printf("%d\n", codes[i]);
    return 0;
}
