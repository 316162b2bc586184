#include "transport/shm/copier.h"

#include <math.h>

#include "base/clock.h"

/* A way that seems slower gets one byte in so many. Primes, so that trials fall on each of a
 * schedule's steps in turn. The reader's cost changes most, with the array's pages. */
static const uint64_t bytes_per_trial_byte[LP_COPY_WAYS] = {
    [LP_COPY_PLAIN] = 127, [LP_COPY_STREAMING] = 127, [LP_COPY_BY_READER] = 31};

/* A reader that works on a frame cannot time its reading. With that, a frame costs about so many
 * times the sender's copy: more if it has to come from memory. */
static const float untimed_reading[] = {[LP_COPY_PLAIN] = 1.6F, [LP_COPY_STREAMING] = 2.2F};

/* For what is not timed, as measured in whole calls. Where one read can stand for many frames, they
 * lose by their cells and headers, and the waits between them. Where it cannot, as in an
 * all-reduce, reading loses, since the sender goes on to write lines that the reader now has. */
static const float frames_handicap = 1.3F, reading_handicap = 1.8F;

/* ---- Choosing ---- */

static uint8_t use_of(const struct lp_iovec *iovec, size_t bytes)
{
    if (iovec->transfer_bytes == 0 || iovec->is_summed)
        return LP_COPY_WORKED_ON;
    if (iovec->ahead > 0 && iovec->is_one_way)
        return LP_COPY_ONE_WAY;
    return iovec->ahead > 0 || bytes >= iovec->transfer_bytes ? LP_COPY_EXCHANGED : LP_COPY_STORED;
}

/* Each spans a factor of four, from 64 KiB on. */
static uint8_t size_of(const struct lp_iovec *iovec)
{
    uint8_t size = 0;
    for (size_t limit = (size_t)64 * 1024;
         iovec->transfer_bytes >= limit && size + 1 < LP_COPY_SIZES; limit *= 4)
        size++;
    return size;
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
static uint8_t best_way(const struct lp_copy_class *class, const size_t bytes_by[LP_COPY_WAYS])
{
    uint8_t best = LP_COPY_PLAIN;
    for (int way = 0; way < LP_COPY_WAYS; way++) {
        if (bytes_by[way] > 0 && cost_of(&class->of[way]) < cost_of(&class->of[best]))
            best = (uint8_t)way;
    }
    return best;
}

/* Returns `usual`, unless another way is due for a trial. */
static uint8_t take_turn(struct lp_copy_class *class, const size_t bytes_by[LP_COPY_WAYS],
                         uint8_t usual)
{
    uint8_t taken = usual;
    for (int way = 0; way < LP_COPY_WAYS; way++) {
        uint64_t unused_for = class->bytes - class->of[way].last_used;
        if (way != usual && bytes_by[way] > 0 &&
            unused_for >= bytes_per_trial_byte[way] * bytes_by[way])
            taken = (uint8_t)way;
    }
    class->bytes += bytes_by[taken];
    class->of[taken].last_used = class->bytes;
    return taken;
}

static uint8_t choose_way(struct lp_copier *copier, struct lp_copy_choice choice,
                          const size_t bytes_by[LP_COPY_WAYS], uint8_t peers_votes)
{
    struct lp_copy_class *class = &copier->classes[choice.use][choice.size];
    uint8_t usual = best_way(class, bytes_by);
    if (choice.use == LP_COPY_EXCHANGED) {
        unsigned bit = 1U << choice.size;
        copier->votes =
            (uint8_t)(usual == LP_COPY_BY_READER ? copier->votes | bit : copier->votes & ~bit);
        if (peers_votes & bit && bytes_by[LP_COPY_BY_READER] > 0)
            usual = LP_COPY_BY_READER;
    }
    return take_turn(class, bytes_by, usual);
}

struct lp_copy_choice lp_copier_fill(struct lp_copier *copier, const struct lp_iovec *iovec,
                                     enum lp_cma cma, uint8_t peers_votes)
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

    size_t bytes_by[LP_COPY_WAYS] = {[LP_COPY_PLAIN] = bytes,
                                     [LP_COPY_STREAMING] = lp_can_stream() ? bytes : 0,
                                     [LP_COPY_BY_READER] = may_refer ? bytes + iovec->ahead : 0};
    struct lp_copy_choice choice = {.use = use_of(iovec, bytes), size_of(iovec), .is_timed = true};
    choice.way = choose_way(copier, choice, bytes_by, peers_votes);
    if (choice.way == LP_COPY_BY_READER)
        return choice;
    double start = lp_now();
    for (const struct lp_iovec_part *part = iovec->at; part < iovec->at + iovec->count; part++)
        lp_copy(part->place, part->source, part->bytes, choice.way == LP_COPY_STREAMING);
    choice.cost = (float)((lp_now() - start) / (double)bytes);
    return choice;
}

/* ---- Learning ---- */

static float whole_cost(struct lp_copy_choice choice, float read_cost)
{
    if (choice.way == LP_COPY_BY_READER)
        return choice.use < LP_COPY_EXCHANGED ? reading_handicap * read_cost : read_cost;
    if (read_cost == 0)
        return choice.cost * untimed_reading[choice.way];
    float longer = fmaxf(choice.cost, read_cost);
    float shorter = fminf(choice.cost, read_cost);
    if (choice.use == LP_COPY_STORED)
        return longer + shorter;
    if (choice.use == LP_COPY_ONE_WAY) /* the two copies overlap, but for the first frame's */
        shorter /= (float)(1 << 2 * choice.size) / 2;
    return frames_handicap * (longer + shorter);
}

void lp_copier_learn(struct lp_copier *copier, struct lp_copy_choice choice, float read_cost)
{
    struct lp_copy_costs *costs = &copier->classes[choice.use][choice.size].of[choice.way];
    costs->latest[costs->count++ % LP_COPY_SAMPLES] = whole_cost(choice, read_cost);
}
