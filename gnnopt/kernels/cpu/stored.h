/* Arrays whose type a caller gives as a number, for the libraries that serve all types. See `storage_of`. */
enum { REALS, BFLOAT16S, FLOAT16S };

#if REAL_BITS == 32
#include "halves.h"
#endif

INLINE const void *element(int64_t storage, const void *array, int64_t i) {
    return (const char *)array + i * (storage == REALS ? sizeof(real) : 2);
}

/* n numbers from `first` on. They are copied to `spare` unless they are reals already. */
INLINE const real *widened(int64_t storage, const void *array, int64_t first, int64_t n, real *spare) {
    if (storage == REALS) return element(storage, array, first);
#if REAL_BITS == 32
    if (storage == BFLOAT16S) widen_bfloat16(spare, element(storage, array, first), n);
    else widen_float16(spare, element(storage, array, first), n);
#endif
    return spare;
}

/* Where to compute the numbers from `first` on. `put_back` then puts them in their place. */
INLINE real *room_for(int64_t storage, void *array, int64_t first, real *spare) {
    return storage == REALS ? (real *)array + first : spare;
}

INLINE void put_back(int64_t storage, void *array, int64_t first, int64_t n, const real *spare) {
#if REAL_BITS == 32
    if (storage == BFLOAT16S) narrow_bfloat16((bfloat16 *)array + first, spare, n);
    if (storage == FLOAT16S) narrow_float16((float16 *)array + first, spare, n);
#endif
}
