#include "transport/shm/copier.h"

#include <stdbool.h>

#include "base/clock.h"
#include "base/util.h"

#ifdef __x86_64__

#include <immintrin.h>

enum {
    LINE_BYTES = 64,
    SMALLEST_TIMED_BYTES = 32 * 1024,
    FIRST_TRIALS = 8,
    FRAMES_PER_TRIAL = 101, /* a prime, so that trials fall on each of a schedule's steps in turn */
};

/* Streaming must win clearly, because it also makes the reader go to memory. */
static const double clear_win = 0.7;

__attribute__((target("avx"))) static void stream(struct lp_iovec_part part)
{
    size_t done = LP_MIN(-(uintptr_t)part.place % LINE_BYTES, part.bytes);
    memcpy(part.place, part.source, done);
    for (; done + LINE_BYTES <= part.bytes; done += LINE_BYTES) {
        const __m256i *source = (const void *)(part.source + done);
        __m256i *line = (void *)(part.place + done);
        __m256i halves[] = {_mm256_loadu_si256(source), _mm256_loadu_si256(source + 1)};
        _mm256_stream_si256(line, halves[0]);
        _mm256_stream_si256(line + 1, halves[1]);
    }
    memcpy(part.place + done, part.source + done, part.bytes - done);
}

/* A copy that was preempted must not count for much. */
static void learn(double *estimate, double sample)
{
    *estimate = *estimate > 0 ? (3 * *estimate + LP_MIN(sample, 3 * *estimate)) / 4 : sample;
}

void lp_copier_fill(struct lp_copier *copier, const struct lp_iovec *iovec)
{
    size_t bytes = 0;
    for (int i = 0; i < iovec->count; i++)
        bytes += iovec->at[i].bytes;
    if (bytes < SMALLEST_TIMED_BYTES || !__builtin_cpu_supports("avx")) {
        lp_iovec_gather(iovec, NULL);
        return;
    }

    double *estimates = copier->seconds_per_byte;
    bool streams = estimates[true] < clear_win * estimates[false];
    if (++copier->frames <= FIRST_TRIALS)
        streams = copier->frames > FIRST_TRIALS / 2;
    else if (copier->frames % FRAMES_PER_TRIAL == 0)
        streams = !streams;

    double start = lp_now();
    if (streams) {
        for (int i = 0; i < iovec->count; i++)
            stream(iovec->at[i]);
        _mm_sfence(); /* nothing else orders them before the frame's number */
    } else {
        lp_iovec_gather(iovec, NULL);
    }
    learn(&estimates[streams], (lp_now() - start) / (double)bytes);
}

#else

void lp_copier_fill(struct lp_copier *copier, const struct lp_iovec *iovec)
{
    (void)copier;
    lp_iovec_gather(iovec, NULL);
}

#endif
