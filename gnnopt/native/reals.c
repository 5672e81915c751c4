/* The functions of `step_map`, on reals. REAL_BITS, VECTOR_BYTES and the functions' numbers are defined first. */
#include "vector.h"

BY_LANE(ceil)
BY_LANE(floor)
BY_LANE(acos)

INLINE vec truth(vec mask) { return v_and(mask, splat(1)); }

#define CASE(name, expression)                                                  \
    case FUNCTION_##name:                                                       \
        for (int64_t i = 0; i < count; i += LANES) {                            \
            const vec a = load(as + i), b = load(bs + i);                       \
            store(y + i, ((void)b, expression));                                \
        }                                                                       \
        break
#define OF_ONE(name) CASE(name, v_##name(a))
#define TEST(name) CASE(name, truth(v_##name(a, b)))

void evaluate(const int64_t *code, int64_t instructions, void *const *registers, int64_t first, int64_t count) {
    for (int64_t k = 0; k < instructions; k++, code += 4) {
        const real *const as = registers[code[1]], *const bs = registers[code[2]], *const cs = registers[code[3]];
        real *const y = registers[first + k];
        switch (code[0]) {
            CASE(add, a + b);
            CASE(sub, a - b);
            CASE(mul, a * b);
            CASE(div, a / b);
            CASE(neg, -a);
            CASE(pow, v_pow(a, b));
            CASE(and, v_and(a, b));
            CASE(or, v_or(a, b));
            CASE(not, 1 - a);
            CASE(where, v_where(v_ne(a, splat(0)), b, load(cs + i)));
            TEST(gt); TEST(ge); TEST(eq); TEST(ne);
            OF_ONE(abs); OF_ONE(exp); OF_ONE(expm1); OF_ONE(log); OF_ONE(log1p); OF_ONE(sqrt); OF_ONE(tanh);
            OF_ONE(sigmoid); OF_ONE(erf); OF_ONE(sin); OF_ONE(cos); OF_ONE(ceil); OF_ONE(floor); OF_ONE(acos);
        }
    }
}
