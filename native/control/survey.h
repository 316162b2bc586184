/* A survey: rank 0 names a call, and every rank reports once it has finished that one.
 *
 * The question goes down the tree of control links, and the reports go up. No call waits for
 * either. One that is lost with a connection is not repeated; rank 0 asks anew after a while. */
#ifndef LP_CONTROL_SURVEY_H
#define LP_CONTROL_SURVEY_H

#include <stdatomic.h>

#include "control/neighbour.h"

struct lp_survey {
    int rank, size;
    uint64_t call;       /* that the latest question has named; 0 before the first */
    unsigned uninformed; /* a bit for each child, by its distance */
    /* Those two may be read without the lock. */
    _Atomic uint64_t due;    /* that call, until this rank has reported; else 0 */
    atomic_bool is_complete; /* rank 0 has all reports */

    /* Of this rank and those below it, in the order in which they came. NULL until then. */
    struct lp_report *reports;
    int count, forwarded;
};

void lp_survey_free(struct lp_survey *survey);

/* On rank 0 to start one, and on the others when the question comes. Calls must rise. */
void lp_survey_begin(struct lp_survey *survey, uint64_t call);

/* Takes this rank's report, or one from below. False if it is malformed. */
bool lp_survey_add(struct lp_survey *survey, const struct lp_report *report);

/* Sends what is due to that neighbour. */
void lp_survey_serve(struct lp_survey *survey, struct lp_neighbour *neighbour);

#endif
