/* The instructions that multiply codes, and which of them this processor has.
 *
 *   method   unit                  an instruction gives                       for
 *   SHORTS   16 bits, a code       32-bit sums of two products                any bits
 *   BYTES    a byte, a code        16-bit sums of two products                up to 6 bits
 *   LOOKUP   a byte, 2 or 4 codes  8-bit sums of all, from a table of 16      1 or 2 bits
 *   DOT      a byte, a code        32-bit sums of four products               VNNI, or Arm's dot product
 *   TILES    a byte, a code        a product of 16 x 64 by 64 x 16            AMX
 *
 * A library built for AVX-512 asks at run time for VNNI and AMX, so an exported one uses them too. */
enum { SHORTS, BYTES, LOOKUP, DOT, TILES };

#if __AVX512BW__ && __linux__ && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define HAS_TILES 1
#include <sys/syscall.h>
#include <unistd.h>
#endif
#if __AVX512BW__
#include <cpuid.h>
#endif

/* Left to choose between memory and a register for `b`, clang always takes memory. */
#define X86_ASM(text)                                                                       \
    do {                                                                                    \
        if (in_memory) __asm__ volatile(text : "+v"(sums), "=&v"(spare) : "v"(a), "m"(*b)); \
        else __asm__ volatile(text : "+v"(sums), "=&v"(spare) : "v"(a), "v"(*b));           \
    } while (0)

/* Given the two apart, gcc takes all of a tile's products first, and runs out of registers. */
#if __AVX2__
#define X86_STEP(product, add) X86_ASM("v" product " %3, %2, %1; v" add " %1, %0, %0")
#else
#define X86_STEP(product, add) \
    __asm__ volatile("movdqa %2, %1; " product " %3, %1; " add " %1, %0" : "+x"(sums), "=&x"(spare) : "x"(a), "x"(*b))
#endif

static int64_t available_methods(void) {
    int64_t methods = 1 << SHORTS | 1 << BYTES;
#if __SSSE3__ || __aarch64__
    methods |= 1 << LOOKUP;
#endif
#if __AVX512BW__
    unsigned a, b, c, d;
    __cpuid_count(7, 0, a, b, c, d);
    methods |= (c >> 11 & 1) << DOT;
#if HAS_TILES
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    if (d >> 25 & 1 && !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA)) methods |= 1 << TILES;
#endif
#elif __AVXVNNI__ || __ARM_FEATURE_DOTPROD
    methods |= 1 << DOT;
#endif
    return methods;
}

INLINE u32v add_products(int method, int in_memory, u32v sums, u32v a, const u32v *b) {
    u32v spare __attribute__((unused));
#if __SSE2__
    if (method == SHORTS) X86_STEP("pmaddwd", "paddd");
#else
    if (method == SHORTS) sums += (a & 0xffff) * (*b & 0xffff) + (a >> 16) * (*b >> 16);
#endif
#if __SSSE3__
    if (method == BYTES) X86_STEP("pmaddubsw", "paddw");
    if (method == LOOKUP) X86_STEP("pshufb", "paddb");
#else
    if (method == BYTES) sums = (u32v)((u16v)sums + ((u16v)a & 255) * ((u16v)*b & 255) + ((u16v)a >> 8) * ((u16v)*b >> 8));
#endif
#if __aarch64__
    if (method == LOOKUP) __asm__("tbl %1.16b, {%2.16b}, %3.16b\n add %0.16b, %0.16b, %1.16b" : "+w"(sums), "=&w"(spare) : "w"(a), "w"(*b));
#endif
    if (method != DOT) return sums;
#if __AVX512BW__
    X86_ASM("vpdpbusd %3, %2, %0");
#elif __AVXVNNI__
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(*b));
#elif __ARM_FEATURE_DOTPROD
    __asm__("udot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(*b));
#endif
    return sums;
}

/* Sixteen bytes, repeated. */
INLINE u32v table_at(const uint8_t *p) {
    const VECTOR_OF(uint32_t, 16) *const entries = (const void *)p;
    u32v table;
#if VECTOR_BYTES == 64
    __asm__("vbroadcasti32x4 %1, %0" : "=v"(table) : "m"(*entries));
#elif VECTOR_BYTES == 32
    __asm__("vbroadcasti128 %1, %0" : "=x"(table) : "m"(*entries));
#else
    table = *entries;
#endif
    return table;
}

/* A bit for each step of these words that is not zero. */
INLINE uint64_t nonzero_steps(int is_bytes, const uint32_t *a, int64_t words) {
    uint64_t found = 0;
#if __SSE2__
    typedef VECTOR_OF(char, 16) bytes;
    typedef VECTOR_OF(int32_t, 16) integers;
    typedef VECTOR_OF(float, 16) floats;
    for (int64_t k = words - 4; k >= 0; k -= 4)
        found = is_bytes ? found << 16 | (__builtin_ia32_pmovmskb128((bytes)(*(const bytes *)(a + k) == 0)) ^ 0xffff)
                         : found << 4 | (__builtin_ia32_movmskps((floats)(*(const integers *)(a + k) == 0)) ^ 0xf);
#else
    for (int64_t k = words * (is_bytes ? 4 : 1); k--;) found = found << 1 | ((is_bytes ? ((const uint8_t *)a)[k] : a[k]) != 0);
#endif
    return found;
}
