/* Follows the integer library's source, and makes the calls that standard input describes.
 *
 * A call is a function's number, then a count of arrays, each with its address in the caller and its size, then their
 * contents. The first array holds the arguments. Addresses in the first two are moved. The answer is the arrays afterwards. */
#include <stdio.h>

int main(void) {
    void *const functions[] = {plan_product, arrange_weights, quantise, linear, aggregate, quantise_by_columns};
    for (int64_t head[2], given[32][2], *arrays[32]; fread(head, 16, 1, stdin) && fread(given, 16, head[1], stdin);) {
        for (int i = 0; i < head[1]; i++)
            if (fread(arrays[i] = malloc(given[i][1]), 1, given[i][1], stdin) != given[i][1]) return 1;
        for (int i = 0; i < 2; i++)
            for (int64_t *word = arrays[i]; word < arrays[i] + given[i][1] / 8; word++)
                for (int k = 0; k < head[1]; k++)
                    if (*word && *word == given[k][0]) *word = (int64_t)arrays[k];
        const int64_t *const x = arrays[0];
        ((void (*)(int64_t, int64_t, int64_t, int64_t))functions[head[0]])(x[0], x[1], x[2], x[3]);
        for (int i = 0; i < head[1]; i++) fwrite(arrays[i], 1, given[i][1], stdout), free(arrays[i]);
        fflush(stdout);
    }
    return 0;
}
