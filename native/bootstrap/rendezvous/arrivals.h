/* What rank 0 knows of a rendezvous: who has come, and whether that agrees. It does no I/O. */
#ifndef LP_BOOTSTRAP_RENDEZVOUS_ARRIVALS_H
#define LP_BOOTSTRAP_RENDEZVOUS_ARRIVALS_H

#include "bootstrap/rendezvous/message.h"

struct lp_arrival {
    uint64_t sender;
    char process[96];
    bool is_present;
    double lost_at; /* in running time, if it was present before; or 0 */
};

struct lp_arrivals {
    int size, missing;
    struct lp_arrival *by_rank;
};

/* Rank 0 is present from the start. Free `by_rank`. */
lpcoll_result lp_arrivals_init(struct lp_arrivals *arrivals, int size);

/* Whether a JOIN could be that of a rank, in any job. */
bool lp_arrivals_is_plausible(const struct lp_rendezvous_header *join);

/* For a plausible JOIN. LPCOLL_ERROR_MISMATCH if it does not fit the others. */
lpcoll_result lp_arrivals_add(struct lp_arrivals *arrivals,
                              const struct lp_rendezvous_header *join);

/* The connection of a rank that is present has ended. */
void lp_arrivals_remove(struct lp_arrivals *arrivals, int rank);

/* LPCOLL_ERROR_PEER once such a rank has stayed away. */
lpcoll_result lp_arrivals_check_losses(const struct lp_arrivals *arrivals);

/* Writes "rank 3" or "ranks 1, 4-7", and returns the lowest. One must be missing. */
int lp_arrivals_describe_missing(const struct lp_arrivals *arrivals, char *text, size_t bytes);

#endif
