#include "transport/shm/copier.h"

#include <math.h>

#include "base/clock.h"

/* Trials of a way that seems slower may add so much to the time. */
static const float trials_share = 0.01F;
enum { LEAST_BYTES_PER_TRIAL_BYTE = 13, MOST_BYTES_PER_TRIAL_BYTE = 101 };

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

/* Each size spans a factor of four, from 256 KiB on. */
static uint8_t class_of(const struct lp_iovec *iovec)
{
    if (iovec->transfer_bytes == 0)
        return 0;
    uint8_t size = 0;
    for (size_t limit = (size_t)256 * 1024; iovec->transfer_bytes >= limit && size + 1 < LP_COPY_SIZES;
         limit *= 4)
        size++;
    return 1 + 2 * size + (iovec->ahead > 0);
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

static bool is_trial_due(const struct lp_copy_class *class, uint8_t way, size_t bytes, float least)
{
    float period = (cost_of(&class->of[way]) / least - 1) / trials_share;
    period = LP_MIN(LP_MAX(period, LEAST_BYTES_PER_TRIAL_BYTE), MOST_BYTES_PER_TRIAL_BYTE);
    return class->bytes - class->of[way].last_used >= (uint64_t)period * bytes;
}

/* `bytes_by` has the most that each way would carry; 0 if it is not possible. */
static uint8_t choose_way(struct lp_copy_class *class, const size_t bytes_by[LP_COPY_WAYS])
{
    uint8_t best = LP_COPY_PLAIN;
    for (uint8_t way = 0; way < LP_COPY_WAYS; way++) {
        if (bytes_by[way] > 0 && cost_of(&class->of[way]) < cost_of(&class->of[best]))
            best = way;
    }
    float least = cost_of(&class->of[best]);
    for (uint8_t way = 0; way < LP_COPY_WAYS && least > 0; way++) {
        if (bytes_by[way] > 0 && is_trial_due(class, way, bytes_by[way], least) && way != best) {
            best = way;
            break;
        }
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

    struct lp_copy_choice choice = {.class = class_of(iovec), .is_timed = true};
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
