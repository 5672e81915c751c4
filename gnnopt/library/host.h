/* Between a library's own functions and the machine. */
#include <stdint.h>

typedef struct {
    const void *data;
    int64_t type, rank, size[8];
} array_t;

/* Returns zero, or a failure with its message. Each result is from malloc. */
int gnnopt_call(const array_t *arguments, array_t *results, int64_t threads, char *message);
