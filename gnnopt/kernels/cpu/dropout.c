/* Dropout with the very mask that torch draws, from its Mersenne Twister, but a vector of words at a time.
 * REAL_BITS and VECTOR_BYTES are defined first. */
#include "vector.h"
#include "stored.h"
#include "threads.h"

enum { WORDS = 624, SHIFT = 397, BATCH = 2048 };

/* The start of what torch.get_rng_state returns. `left` is one more than the words still to be read from `next`. */
typedef struct {
    uint64_t seed;
    int32_t left, seeded;
    uint64_t next, words[WORDS];
} generator_t;

INLINE uint32_t twist(uint32_t high, uint32_t low, uint32_t far) {
    return far ^ (((high & 0x80000000) | (low & 0x7fffffff)) >> 1) ^ (-(low & 1) & 0x9908b0df);
}

static void advance(uint32_t *words) {
    uint32_t old[WORDS];
    memcpy(old, words, sizeof old);
#pragma omp simd
    for (int i = 0; i < WORDS - SHIFT; i++) words[i] = twist(old[i], old[i + 1], old[i + SHIFT]);
#pragma omp simd safelen(128)
    for (int i = WORDS - SHIFT; i < WORDS - 1; i++) words[i] = twist(old[i], old[i + 1], words[i + SHIFT - WORDS]);
    words[WORDS - 1] = twist(old[WORDS - 1], words[0], words[SHIFT - 1]);
}

INLINE uint32_t temper(uint32_t y) {
    y ^= y >> 11;
    y ^= (y << 7) & 0x9d2c5680;
    y ^= (y << 15) & 0xefc60000;
    return y ^ (y >> 18);
}

/* Two words make a number of 53 bits, and an element is kept if that is below the threshold. Returns the next word. */
static int64_t draw_run(uint32_t *words, int64_t next, int64_t count, int64_t threshold, uint8_t *kept) {
    uint32_t drawn[2 * BATCH];
    const uint32_t high_limit = threshold >> 32, low_limit = threshold;
    for (int64_t first = 0; first < count; first += BATCH) {
        const int64_t size = count - first < BATCH ? count - first : BATCH;
        for (int64_t filled = 0; filled < 2 * size;) {
            if (next == WORDS) advance(words), next = 0;
            const int64_t run = WORDS - next < 2 * size - filled ? WORDS - next : 2 * size - filled;
#pragma omp simd
            for (int64_t i = 0; i < run; i++) drawn[filled + i] = temper(words[next + i]);
            filled += run, next += run;
        }
#pragma omp simd
        for (int64_t i = 0; i < size; i++) {
            const uint32_t high = drawn[2 * i] & 0x1fffff;
            kept[first + i] = (high < high_limit) | ((high == high_limit) & (drawn[2 * i + 1] < low_limit));
        }
    }
    return next;
}

/* Each row goes to its place in `kept`. One whose place is negative only moves the generator on. */
void draw(generator_t *generator, int64_t rows, int64_t width, const int64_t *places, int64_t threshold, uint8_t *kept) {
    uint32_t words[WORDS];
    for (int i = 0; i < WORDS; i++) words[i] = generator->words[i];
    int64_t next = generator->left > 1 ? generator->next : WORDS;
    for (int64_t row = 0; row < rows; row++) {
        if (places[row] >= 0) next = draw_run(words, next, width, threshold, kept + places[row] * width);
        else for (next += 2 * width; next > WORDS; next -= WORDS) advance(words);
    }
    for (int i = 0; i < WORDS; i++) generator->words[i] = words[i];
    generator->next = next, generator->left = WORDS - next + 1;
}

/* What torch.randint(2**62, ()) draws. */
int64_t draw_seed(generator_t *generator) {
    uint32_t words[WORDS];
    for (int i = 0; i < WORDS; i++) words[i] = generator->words[i];
    int64_t next = generator->left > 1 ? generator->next : WORDS;
    uint64_t seed = 0;
    for (int half = 0; half < 2; half++) {
        if (next == WORDS) advance(words), next = 0;
        seed = seed << 32 | temper(words[next++]);
    }
    for (int i = 0; i < WORDS; i++) generator->words[i] = words[i];
    generator->next = next, generator->left = WORDS - next + 1;
    return seed % (1ull << 62);
}

JOB(scale_batches, int64_t storage, count; const void *x; const uint8_t *kept; real by; void *y;) {
    FOR_OWN(batch, (j.count + BATCH - 1) / BATCH) {
        real spare[BATCH];
        const int64_t first = batch * BATCH, size = j.count - first < BATCH ? j.count - first : BATCH;
        const real *const from = widened(j.storage, j.x, first, size, spare);
        real *const into = room_for(j.storage, j.y, first, spare);
#pragma omp simd
        for (int64_t i = 0; i < size; i++) into[i] = from[i] * (j.kept[first + i] * j.by);
        put_back(j.storage, j.y, first, size, spare);
    }
}

/* It multiplies by zero as torch does, so that NaN is never dropped. */
void scale(int64_t threads, int64_t storage, int64_t count, const void *x, const uint8_t *kept, const real *factor, void *y) {
    SHARE(count > BATCH ? threads : 1, scale_batches, storage, count, x, kept, *factor, y);
}
