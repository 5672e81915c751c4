/* The products that dense.c lends to generated kernels, for one block of contiguous rows. */
typedef struct {
    /* Lays a matrix out for `multiply`, in at most depth + 1 rows of the width rounded up to 64. */
    void (*pack)(int64_t depth, int64_t width, int64_t depth_stride, int64_t width_stride, const real *matrix, real *packed);
    /* y = x matrix */
    void (*multiply)(int64_t rows, int64_t depth, int64_t width, const real *x, const real *packed, real *y);
    /* total += x' y */
    void (*add_outer)(int64_t rows, int64_t depth, int64_t width, const real *x, const real *y, real *total);
} dense_t;
