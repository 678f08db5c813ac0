/* A Bloom filter of 64-bit hashes, in which each hash touches one cache line.
 *
 * A block is eight little-endian words of 64 bits. The high half of a hash picks the block, and
 * each round sets one bit in every word. Any thread may call any function at any time.
 */
#ifndef BLOOM_H
#define BLOOM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The build script hands what stands between the two marks to cffi. */
/* cffi: begin */
#define BLOOM_BLOCK_BYTES 64

typedef struct {
    uint8_t *bits;   /* Aligned to a block. */
    uint32_t blocks;
    uint32_t rounds; /* 1 or 2. */
    bool vector;     /* Whether to use AVX2 or NEON. The bits are the same either way. */
    void *memory;
    long writer;     /* The lock that adds take. */
} bloom;

void bloom_add_many(bloom *filter, const uint64_t *hashes, size_t count);
void bloom_test_many(const bloom *filter, const uint64_t *hashes, size_t count, bool *found);

typedef struct {
    double fill;       /* The share of bits that are set. */
    double error_rate; /* The chance that a hash which was never added is found. */
} bloom_load;

/* Judged from the first `sample` blocks, which are as good as any others. */
bloom_load bloom_survey(const bloom *filter, uint32_t sample);

/* For the child of a fork: frees the locks of the threads that it did not inherit. */
void bloom_forked(void);
/* cffi: end */

/* False if there is no memory. */
bool bloom_init(bloom *filter, uint32_t blocks, uint32_t rounds);
void bloom_release(bloom *filter);
void bloom_add(bloom *filter, uint64_t hash);
bool bloom_test(const bloom *filter, uint64_t hash);

#endif
