#include "base/streaming.h"

#include <string.h>

#include "base/util.h"

#ifdef __x86_64__

#include <immintrin.h>

enum { LINE_BYTES = 64 };

bool lp_can_stream(void)
{
    return __builtin_cpu_supports("avx");
}

__attribute__((target("avx"))) static void stream(char *target, const char *source, size_t bytes)
{
    size_t done = LP_MIN(-(uintptr_t)target % LINE_BYTES, bytes);
    memcpy(target, source, done);
    for (; done + LINE_BYTES <= bytes; done += LINE_BYTES) {
        const __m256i *from = (const void *)(source + done);
        __m256i *line = (void *)(target + done);
        __m256i halves[] = {_mm256_loadu_si256(from), _mm256_loadu_si256(from + 1)};
        _mm256_stream_si256(line, halves[0]);
        _mm256_stream_si256(line + 1, halves[1]);
    }
    memcpy(target + done, source + done, bytes - done);
    _mm_sfence();
}

void lp_copy_streaming(void *target, const void *source, size_t bytes)
{
    if (lp_can_stream())
        stream(target, source, bytes);
    else
        memcpy(target, source, bytes);
}

#else

bool lp_can_stream(void)
{
    return false;
}

void lp_copy_streaming(void *target, const void *source, size_t bytes)
{
    memcpy(target, source, bytes);
}

#endif
