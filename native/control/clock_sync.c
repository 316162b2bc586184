#include "control/clock_sync.h"

#include <math.h>

#include "base/clock.h"
#include "control/tree.h"

enum { QUESTIONS = 6 };

static const double renewal_seconds = 10;
static const double drift = 50e-6; /* of two clocks, at the most */
static const double retry_seconds = 0.005;
static const double lost_answer_seconds = 5;
static const double longest_good_round_trip = 0.005; /* above it, one answer does for a start */

static const struct lp_clock_offset unknown = {0, INFINITY};

void lp_clock_sync_init(struct lp_clock_sync *sync, int rank)
{
    *sync = (struct lp_clock_sync){rank, rank == 0 ? (struct lp_clock_offset){0} : unknown,
                                   .found_at = -INFINITY};
}

void lp_clock_sync_renew(struct lp_clock_sync *sync)
{
    if (sync->rank == 0 || sync->questions_left > 0 || lp_now() < sync->found_at + renewal_seconds)
        return;
    sync->questions_left = QUESTIONS;
    sync->next_question = 0;
    /* Busy links may give no better answers than idle ones did. */
    sync->best = sync->offset;
    sync->best.uncertainty += drift * (lp_now() - sync->found_at);
}

void lp_clock_sync_answer(struct lp_clock_sync *sync, struct lp_neighbour *neighbour,
                          struct lp_clock_reading question)
{
    lp_clock_sync_renew(sync);
    struct lp_clock_reading answer = {question.asked_at, lp_now() + sync->offset.seconds,
                                      sync->offset.uncertainty};
    if (lp_neighbour_flush(neighbour))
        lp_neighbour_send(neighbour, LP_CLOCK_ANSWER, &answer, sizeof answer);
}

void lp_clock_sync_take(struct lp_clock_sync *sync, struct lp_clock_reading answer)
{
    double now = lp_now();
    double half = (now - answer.asked_at) / 2;
    struct lp_clock_offset offset = {answer.time + half - now, answer.uncertainty + half};
    sync->next_question = now + retry_seconds;
    if (sync->questions_left == 0 || !isfinite(offset.seconds + offset.uncertainty))
        return;
    sync->next_question = now;
    if (offset.uncertainty < sync->best.uncertainty)
        sync->best = offset;
    if (--sync->questions_left == 0)
        sync->found_at = now;
    if (sync->questions_left == 0 || (isinf(sync->found_at) && 2 * half > longest_good_round_trip))
        sync->offset = sync->best;
}

void lp_clock_sync_serve(struct lp_clock_sync *sync, struct lp_neighbour *neighbour,
                         double *seconds)
{
    if (sync->questions_left == 0 || neighbour->rank != lp_tree_parent(sync->rank) ||
        !lp_neighbour_flush(neighbour))
        return;
    double now = lp_now();
    if (now >= sync->next_question) {
        sync->next_question = now + lost_answer_seconds;
        struct lp_clock_reading question = {.asked_at = now};
        lp_neighbour_send(neighbour, LP_CLOCK_QUESTION, &question, sizeof question);
    }
    *seconds = LP_MIN(*seconds, sync->next_question - now);
}
