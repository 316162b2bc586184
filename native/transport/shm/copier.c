#include "transport/shm/copier.h"

#include <math.h>

#include "base/clock.h"

/* A way that seems slower gets one byte in so many. A prime, so that its trials fall on each of a
 * schedule's steps in turn. */
enum { BYTES_PER_TRIAL_BYTE = 61 };

/* Streaming also makes the reader go to memory, so where that is not timed it must win clearly. */
static const float streaming_handicap = 1.4F;

/* ---- Streaming stores ---- */

#ifdef __x86_64__

#include <immintrin.h>

enum { LINE_BYTES = 64 };

__attribute__((target("avx"))) static void stream_part(struct lp_iovec_part part)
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

static bool can_stream(void)
{
    return __builtin_cpu_supports("avx");
}

static void stream(const struct lp_iovec *iovec)
{
    for (int i = 0; i < iovec->count; i++)
        stream_part(iovec->at[i]);
    _mm_sfence(); /* nothing else orders them before the frame's number */
}

#else

static bool can_stream(void)
{
    return false;
}

static void stream(const struct lp_iovec *iovec)
{
    lp_iovec_gather(iovec, NULL);
}

#endif

/* ---- Choosing ---- */

/* Each spans a factor of four, from 256 KiB on. */
static uint8_t class_of(size_t transfer_bytes)
{
    uint8_t class = transfer_bytes > 0;
    for (size_t limit = (size_t)256 * 1024; transfer_bytes >= limit && class + 1 < LP_COPY_CLASSES;
         limit *= 4)
        class ++;
    return class;
}

/* The least, since preemption and page faults only ever add. A way with too few samples is free,
 * and so gets tried. */
static float cost_of(const struct lp_copy_costs *costs)
{
    float least = costs->latest[0];
    for (int i = 1; i < LP_COPY_SAMPLES; i++)
        least = LP_MIN(least, costs->latest[i]);
    return least;
}

/* `bytes_by` has the most that each way would carry; 0 if it is not possible. */
static uint8_t choose_way(struct lp_copy_class *class, const size_t bytes_by[LP_COPY_WAYS])
{
    uint8_t best = LP_COPY_PLAIN;
    for (uint8_t way = 0; way < LP_COPY_WAYS; way++) {
        if (bytes_by[way] > 0 && cost_of(&class->of[way]) < cost_of(&class->of[best]))
            best = way;
    }
    for (uint8_t way = 0; way < LP_COPY_WAYS; way++) {
        uint64_t unused_for = class->bytes - class->of[way].last_used;
        if (bytes_by[way] > 0 && unused_for >= BYTES_PER_TRIAL_BYTE * bytes_by[way])
            best = way;
    }
    class->bytes += bytes_by[best];
    class->of[best].last_used = class->bytes;
    return best;
}

struct lp_copy_choice lp_copier_fill(struct lp_copier *copier, const struct lp_iovec *iovec,
                                     enum lp_cma cma)
{
    size_t bytes = 0;
    for (int i = 0; i < iovec->count; i++)
        bytes += iovec->at[i].bytes;
    bool may_refer = cma != LP_CMA_NEVER && iovec->transfer_bytes > 0 && bytes > 0;
    if (may_refer && cma == LP_CMA_WHERE_ALLOWED)
        return (struct lp_copy_choice){LP_COPY_BY_READER, .is_timed = false};
    if (bytes < LP_SMALLEST_TIMED_COPY) {
        lp_iovec_gather(iovec, NULL);
        return (struct lp_copy_choice){LP_COPY_PLAIN, .is_timed = false};
    }

    struct lp_copy_choice choice = {.class = class_of(iovec->transfer_bytes), .is_timed = true};
    size_t bytes_by[LP_COPY_WAYS] = {[LP_COPY_PLAIN] = bytes,
                                     [LP_COPY_STREAMING] = can_stream() ? bytes : 0,
                                     [LP_COPY_BY_READER] = may_refer ? bytes + iovec->ahead : 0};
    choice.way = choose_way(&copier->classes[choice.class], bytes_by);
    double start = lp_now();
    if (choice.way == LP_COPY_PLAIN)
        lp_iovec_gather(iovec, NULL);
    else if (choice.way == LP_COPY_STREAMING)
        stream(iovec);
    choice.cost = (float)((lp_now() - start) / (double)bytes_by[choice.way]);
    return choice;
}

void lp_copier_learn(struct lp_copier *copier, struct lp_copy_choice choice, float read_cost)
{
    float cost = choice.cost + read_cost;
    if (choice.class == 0)
        cost = choice.way == LP_COPY_STREAMING ? streaming_handicap * choice.cost : choice.cost;
    else if (read_cost == 0) /* as with a GPU's array: to read into the frame only adds a copy */
        cost = choice.way == LP_COPY_BY_READER ? INFINITY : 2 * choice.cost;
    struct lp_copy_costs *costs = &copier->classes[choice.class].of[choice.way];
    costs->latest[costs->count++ % LP_COPY_SAMPLES] = cost;
}
