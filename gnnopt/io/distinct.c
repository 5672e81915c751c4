/* A hash table of byte strings, with linear probing. A slot holds a string's 32-bit hash above its code plus one. */
#include <stdint.h>
#include <string.h>

#define GROUP 64

static inline uint64_t mix(uint64_t x) {
    unsigned __int128 product = (unsigned __int128)x * 0x9E3779B97F4A7C15u;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static inline uint32_t hash(const char *text, int64_t length, uint64_t seed) {
    uint64_t state = seed + length, word = 0;
    for (int64_t i = 0; i + 8 < length; i += 8) {
        memcpy(&word, text + i, 8);
        state = mix(state ^ word);
    }
    if (length >= 8) memcpy(&word, text + length - 8, 8);
    else if (length >= 4) {
        memcpy(&word, text, 4);
        memcpy((char *)&word + 4, text + length - 4, 4);
    } else for (int64_t i = 0; i < length; i++) word = word << 8 | (uint8_t)text[i];
    return mix(mix(state ^ word) ^ seed);
}

/* The first slot from `place` on that is free or has this hash. */
static inline uint64_t probe(const uint64_t *slots, uint64_t mask, uint64_t place, uint32_t hashed) {
    while (slots[place &= mask] && slots[place] >> 32 != hashed) place++;
    return place;
}

void move_slots(int64_t count, const uint64_t *old, uint64_t mask, uint64_t *slots) {
    for (int64_t i = 0; i < count; i++) {
        if (!old[i]) continue;
        uint64_t place = old[i] >> 32;
        while (slots[place &= mask]) place++;
        slots[place] = old[i];
    }
}

/* Gives the code of each string in `width` Arrow columns, row by row, and returns the new number of strings.
   The caller has made room for all of them to be new. A look-up misses the cache three times, so a group of them
   takes each step together. */
int encode(int64_t rows, int64_t width, const int32_t *const *starts, const char *const *texts, int32_t *codes,
           int64_t count, int64_t *offsets, char *kept, uint64_t seed, uint64_t mask, uint64_t *slots) {
    const char *text[GROUP];
    int64_t length[GROUP], likely[GROUP];
    uint32_t hashed[GROUP];
    for (int64_t row = 0; row < rows;) {
        int size = 0;
        for (; row < rows && size + width <= GROUP; row++)
            for (int64_t column = 0; column < width; column++, size++) {
                text[size] = texts[column] + starts[column][row];
                length[size] = starts[column][row + 1] - starts[column][row];
                hashed[size] = hash(text[size], length[size], seed);
                __builtin_prefetch(slots + (hashed[size] & mask));
            }
        for (int i = 0; i < size; i++) {
            uint64_t slot = slots[probe(slots, mask, hashed[i], hashed[i])];
            likely[i] = slot ? (uint32_t)slot - 1 : 0;
            __builtin_prefetch(offsets + likely[i]);
        }
        for (int i = 0; i < size; i++) {
            __builtin_prefetch(kept + offsets[likely[i]]);
            __builtin_prefetch(kept + offsets[likely[i]] + length[i]);
        }
        for (int i = 0; i < size; i++)
            for (uint64_t place = hashed[i];; place++) {
                place = probe(slots, mask, place, hashed[i]);
                if (!slots[place]) {
                    memcpy(kept + offsets[count], text[i], length[i]);
                    offsets[count + 1] = offsets[count] + length[i];
                    slots[place] = (uint64_t)hashed[i] << 32 | ++count;
                }
                int32_t code = (uint32_t)slots[place] - 1;
                if (offsets[code + 1] - offsets[code] == length[i] && !memcmp(kept + offsets[code], text[i], length[i])) {
                    *codes++ = code;
                    break;
                }
            }
    }
    return count;
}
