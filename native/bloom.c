/* Adds take a lock, because a vector store would undo a bit that another thread had just set.
 * Tests take none: bits are only ever set, so whatever mix of old and new bytes a test reads, it
 * sees every add that finished before it began.
 */
#include "bloom.h"

#include <stdlib.h>
#include <string.h>

#include "platform.h"

#define WORDS 8
#define AHEAD 16 /* How many blocks are on their way from memory during a bulk call. */

/* Part of the byte format: the first 32 bits of the fractions of the square roots of the first
 * eight primes, made odd. */
static const uint32_t SALTS[WORDS] = {
    0x6a09e667, 0xbb67ae85, 0x3c6ef373, 0xa54ff53b, 0x510e527f, 0x9b05688d, 0x1f83d9ab, 0x5be0cd19,
};

static inline uint8_t *block_of(const bloom *filter, uint64_t hash) {
    return filter->bits + (size_t)((hash >> 32) * filter->blocks >> 32) * BLOOM_BLOCK_BYTES;
}

/* In word i, a round sets the bit that the top six bits of seed * SALTS[i] name. */
static inline uint32_t seed_of(uint64_t hash, uint32_t round) {
    return (uint32_t)(round ? hash * UINT64_C(0x9e3779b97f4a7c15) >> 32 : hash);
}

/* Byte by byte, so that the machine's byte order does not matter. */
static inline void plain_set(uint8_t *block, uint32_t seed) {
    for (int word = 0; word < WORDS; word++) {
        uint32_t bit = seed * SALTS[word] >> 26;
        block[8 * word + bit / 8] |= (uint8_t)(1 << bit % 8);
    }
}

static inline bool plain_has(const uint8_t *block, uint32_t seed) {
    int all = 1;
    for (int word = 0; word < WORDS; word++) {
        uint32_t bit = seed * SALTS[word] >> 26;
        all &= block[8 * word + bit / 8] >> bit % 8;
    }
    return all;
}

#if defined(BLOOM_AVX2)

VECTOR static inline __m256i mask_of(uint32_t seed, int half) {
    __m128i salts = _mm_loadu_si128((const __m128i *)SALTS + half);
    __m128i bits = _mm_srli_epi32(_mm_mullo_epi32(_mm_set1_epi32((int)seed), salts), 26);
    return _mm256_sllv_epi64(_mm256_set1_epi64x(1), _mm256_cvtepu32_epi64(bits));
}

VECTOR static inline void vector_set(uint8_t *block, uint32_t seed) {
    __m256i *halves = (__m256i *)block;
    halves[0] = _mm256_or_si256(halves[0], mask_of(seed, 0));
    halves[1] = _mm256_or_si256(halves[1], mask_of(seed, 1));
}

VECTOR static inline bool vector_has(const uint8_t *block, uint32_t seed) {
    const __m256i *halves = (const __m256i *)block;
    return _mm256_testc_si256(halves[0], mask_of(seed, 0)) &
           _mm256_testc_si256(halves[1], mask_of(seed, 1));
}

#elif defined(BLOOM_NEON)

static inline uint8x16_t mask_of(uint32_t seed, int quarter) {
    uint32x2_t bits = vshr_n_u32(vmul_n_u32(vld1_u32(SALTS + 2 * quarter), seed), 26);
    return vreinterpretq_u8_u64(vshlq_u64(vdupq_n_u64(1), vreinterpretq_s64_u64(vmovl_u32(bits))));
}

static inline void vector_set(uint8_t *block, uint32_t seed) {
    for (int quarter = 0; quarter < 4; quarter++, block += 16)
        vst1q_u8(block, vorrq_u8(vld1q_u8(block), mask_of(seed, quarter)));
}

static inline bool vector_has(const uint8_t *block, uint32_t seed) {
    uint8x16_t missing = vdupq_n_u8(0);
    for (int quarter = 0; quarter < 4; quarter++, block += 16)
        missing = vorrq_u8(missing, vbicq_u8(mask_of(seed, quarter), vld1q_u8(block)));
    return vmaxvq_u8(missing) == 0;
}

#else
#define vector_set plain_set
#define vector_has plain_has
#endif

/* A macro, since each path's loop must be compiled for that path's instructions. The loops read a
 * copy of the shape, which their stores cannot alias. */
#define LOOPS(path, target)                                                                        \
    target static void path##_add(const bloom *filter, const uint64_t *hashes, size_t count) {     \
        const bloom shape = SHAPE(filter);                                                         \
        for (size_t i = 0; i < count; i++) {                                                       \
            if (i + AHEAD < count) PREFETCH(block_of(&shape, hashes[i + AHEAD]));                  \
            uint64_t hash = hashes[i];                                                             \
            uint8_t *block = block_of(&shape, hash);                                               \
            path##_set(block, seed_of(hash, 0));                                                   \
            if (shape.rounds > 1) path##_set(block, seed_of(hash, 1));                             \
        }                                                                                          \
    }                                                                                              \
    target static inline bool path##_test_one(const bloom *filter, uint64_t hash) {                \
        const uint8_t *block = block_of(filter, hash);                                             \
        bool found = path##_has(block, seed_of(hash, 0));                                          \
        if (filter->rounds > 1) found &= path##_has(block, seed_of(hash, 1));                      \
        return found;                                                                              \
    }                                                                                              \
    target static void path##_test(const bloom *filter, const uint64_t *hashes, size_t count,      \
                                   bool *found) {                                                  \
        const bloom shape = SHAPE(filter);                                                         \
        for (size_t i = 0; i < count; i++) {                                                       \
            if (i + AHEAD < count) PREFETCH(block_of(&shape, hashes[i + AHEAD]));                  \
            found[i] = path##_test_one(&shape, hashes[i]);                                         \
        }                                                                                          \
    }
#define SHAPE(filter) {.bits = filter->bits, .blocks = filter->blocks, .rounds = filter->rounds}

LOOPS(plain, )
LOOPS(vector, VECTOR)

/* A lock is held only if it holds this number, which changes in the child of a fork. */
static long generation = 1;

void bloom_forked(void) { generation++; }

void bloom_add_many(bloom *filter, const uint64_t *hashes, size_t count) {
    while (EXCHANGE(&filter->writer, generation) == generation) YIELD();
    (filter->vector ? vector_add : plain_add)(filter, hashes, count);
    RELEASE(&filter->writer);
}

void bloom_add(bloom *filter, uint64_t hash) { bloom_add_many(filter, &hash, 1); }

void bloom_test_many(const bloom *filter, const uint64_t *hashes, size_t count, bool *found) {
    (filter->vector ? vector_test : plain_test)(filter, hashes, count, found);
}

bool bloom_test(const bloom *filter, uint64_t hash) {
    return filter->vector ? vector_test_one(filter, hash) : plain_test_one(filter, hash);
}

static inline uint32_t ones(const uint8_t *bytes) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    word -= word >> 1 & UINT64_C(0x5555555555555555);
    word = (word & UINT64_C(0x3333333333333333)) + (word >> 2 & UINT64_C(0x3333333333333333));
    word = (word + (word >> 4)) & UINT64_C(0x0f0f0f0f0f0f0f0f);
    return (uint32_t)(word * UINT64_C(0x0101010101010101) >> 56);
}

bloom_load bloom_survey(const bloom *filter, uint32_t sample) {
    size_t blocks = sample < filter->blocks ? sample : filter->blocks;
    bloom_load load = {0, 0};
    for (size_t block = 0; block < blocks; block++) {
        double passes = 1;
        for (int word = 0; word < WORDS; word++) {
            double share = ones(filter->bits + block * BLOOM_BLOCK_BYTES + 8 * word) / 64.0;
            load.fill += share;
            passes *= share;
        }
        load.error_rate += filter->rounds > 1 ? passes * passes : passes;
    }
    load.fill /= (double)blocks * WORDS;
    load.error_rate /= (double)blocks;
    return load;
}

bool bloom_init(bloom *filter, uint32_t blocks, uint32_t rounds) {
    /* calloc checks the product, and its pages cost nothing until they are written. */
    uint8_t *memory = blocks < UINT32_MAX ? calloc((size_t)blocks + 1, BLOOM_BLOCK_BYTES) : NULL;
    if (!memory) return false;
    *filter = (bloom){
        .bits = memory + (BLOOM_BLOCK_BYTES - (uintptr_t)memory % BLOOM_BLOCK_BYTES),
        .blocks = blocks,
        .rounds = rounds,
        .vector = has_vectors(),
        .memory = memory,
    };
    return true;
}

void bloom_release(bloom *filter) { free(filter->memory); }
