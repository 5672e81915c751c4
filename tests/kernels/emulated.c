/* Runs one kernel, linked with driver.c and dense.c, on a call that standard input describes.
 *
 * The input is a count, then for each word of the call its value and the size of the array that it points to, if any,
 * then those arrays. The output is the arrays afterwards. */
#include <stdio.h>
#include "vector.h"
#include "dense.h"
#include "driver.h"

extern const kernel_t kernel;
extern const dense_t routines;
int run(const kernel_t *kernel, const call_t *call);

int main(void) {
    int64_t count, given[256][2], words[256];
    if (!fread(&count, 8, 1, stdin) || !fread(given, 16, count, stdin)) return 1;
    for (int i = 0; i < count; i++) {
        words[i] = given[i][1] ? (int64_t)malloc(given[i][1]) : given[i][0];
        if (given[i][1] && !fread((void *)words[i], given[i][1], 1, stdin)) return 1;
    }
    call_t *const call = (call_t *)words;
    if (call->dense) call->dense = &routines;
    if (run(&kernel, call)) return 1;
    for (int i = 0; i < count; i++) fwrite((void *)words[i], given[i][1], 1, stdout);
    return 0;
}
