/* All the differences between compilers and CPUs, but for the vector code itself. */
#ifndef BLOOM_PLATFORM_H
#define BLOOM_PLATFORM_H

#include <stdbool.h>

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#define YIELD() SwitchToThread()
#else
#include <sched.h>
#define YIELD() sched_yield()
#endif

#if defined(__x86_64__) || (defined(_M_X64) && !defined(_M_ARM64EC))
#define BLOOM_AVX2
#include <immintrin.h>
#elif defined(__AARCH64EL__) || defined(_M_ARM64)
#define BLOOM_NEON
#include <arm_neon.h>
#endif

#ifdef _MSC_VER
#include <intrin.h>
#define EXCHANGE(word, value) _InterlockedExchange(word, value)
#define RELEASE(word) _InterlockedExchange(word, 0)
#define PREFETCH(address) PreFetchCacheLine(PF_TEMPORAL_LEVEL_1, address)
#else
#define EXCHANGE(word, value) __atomic_exchange_n(word, value, __ATOMIC_ACQUIRE)
#define RELEASE(word) __atomic_store_n(word, 0, __ATOMIC_RELEASE)
#define PREFETCH(address) __builtin_prefetch(address)
#endif

/* Only the functions so marked may use AVX2, so the rest run on any x86-64. */
#if defined(BLOOM_AVX2) && (defined(__GNUC__) || defined(__clang__))
#define VECTOR __attribute__((target("avx2")))
#else
#define VECTOR
#endif

static inline bool has_vectors(void) {
#if defined(BLOOM_AVX2) && defined(_WIN32)
    return IsProcessorFeaturePresent(40); /* PF_AVX2_INSTRUCTIONS_AVAILABLE; older SDKs lack it. */
#elif defined(BLOOM_AVX2)
    return __builtin_cpu_supports("avx2");
#elif defined(BLOOM_NEON)
    return true;
#else
    return false;
#endif
}

#endif
