/* Finds the offset of this rank's clock to rank 0's.
 *
 * A rank asks its parent in the tree for the time, several times, and goes by the quickest answer.
 * That is right to within half of its round trip. A parent that is asked asks its own, so ranks
 * need not agree on who asks. */
#ifndef LP_CONTROL_CLOCK_SYNC_H
#define LP_CONTROL_CLOCK_SYNC_H

#include "control/neighbour.h"

struct lp_clock_sync {
    int rank;
    struct lp_clock_offset offset; /* of the latest series of questions that has ended */
    double found_at;

    int questions_left;
    double next_question; /* an answer brings it forward */
    struct lp_clock_offset best;
};

void lp_clock_sync_init(struct lp_clock_sync *sync, int rank);

/* Starts a series, unless one is under way or has ended a few seconds ago. */
void lp_clock_sync_renew(struct lp_clock_sync *sync);

void lp_clock_sync_answer(struct lp_clock_sync *sync, struct lp_neighbour *neighbour,
                          struct lp_clock_reading question);
void lp_clock_sync_take(struct lp_clock_sync *sync, struct lp_clock_reading answer);

/* Asks that neighbour, if it is time to. Lowers *seconds to when this must run again. */
void lp_clock_sync_serve(struct lp_clock_sync *sync, struct lp_neighbour *neighbour,
                         double *seconds);

#endif
