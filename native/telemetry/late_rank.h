/* Finds the rank that keeps the others waiting call after call, from the totals of surveys.
 *
 * Between the ends of two calls, the same time passes on every rank. One that was away for longer
 * than the others has come late. One that only passed the wait on spent it within a call, and so
 * does one whose link is slow. Clocks serve only to clear a rank that has left a call early, as a
 * root does, and then waited for the others in another library. */
#ifndef LP_TELEMETRY_LATE_RANK_H
#define LP_TELEMETRY_LATE_RANK_H

#include <stdbool.h>

#include "control/report.h"
#include "lpcoll.h"

/* The surveys since a rank was first among the latest, as long as no other has taken its place. */
struct lp_lateness {
    int times;       /* that it was among them */
    double evidence; /* in bits: how unlikely that is by chance */
    double seconds, elapsed;
    uint64_t calls;
};

struct lp_late_ranks {
    int size;
    bool is_crowded; /* ranks share processors, so some always lag */
    int surveys;
    uint64_t call;           /* of the survey before */
    uint64_t first_arrivals; /* rank 0's, since then */
    struct lp_rank_times {
        struct lp_time_totals totals;
        double excess; /* in the latest survey */
        struct lp_lateness lateness;
        bool was_named;
    } * of;
    double *scratch;
};

struct lp_late_rank {
    int rank;   /* or LP_NO_RANK */
    int others; /* that are about as late */
    struct lp_lateness lateness;
};

/* Free it even after a failure. */
lpcoll_result lp_late_ranks_init(struct lp_late_ranks *late, int size, bool is_crowded);
void lp_late_ranks_free(struct lp_late_ranks *late);

/* Takes a report of each rank, in any order. No rank is returned twice. */
struct lp_late_rank lp_late_ranks_judge(struct lp_late_ranks *late,
                                        const struct lp_report *reports);

#endif
