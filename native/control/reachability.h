/* Which ranks seem to have ended without a word. That is only inferred from resets and refusals,
 * which a firewall can cause too. So it counts only after a while, and can be taken back: by the
 * rank itself once it hears of it, or by any that reaches it.
 *
 * Each rank has an epoch that only rises, so all who exchange them agree in the end. Its last two
 * bits are the verdict. */
#ifndef LP_CONTROL_REACHABILITY_H
#define LP_CONTROL_REACHABILITY_H

#include "control/messages.h"

enum lp_verdict {
    LP_REACHABLE,
    LP_UNREACHABLE, /* it may have closed in good order, which ends only the calls that need it */
    LP_LOST,
};

struct lp_reachability {
    int rank;
    int size;
    uint16_t *epochs;  /* by rank, in whole pages */
    double *since;     /* by rank: the running time of its latest change */
    unsigned changed;  /* a bit for each page, for the caller to clear */
    unsigned non_zero; /* the same */
};

/* Free it even after a failure. */
lpcoll_result lp_reachability_init(struct lp_reachability *reachability, int rank, int size);
void lp_reachability_free(struct lp_reachability *reachability);

/* Only LP_REACHABLE replaces a worse verdict. */
void lp_reachability_set(struct lp_reachability *reachability, int rank, enum lp_verdict verdict);

/* The page must exist. */
void lp_reachability_merge(struct lp_reachability *reachability, int page,
                           const struct lp_epochs *heard);

/* LP_REACHABLE while a worse one is too new to count. */
enum lp_verdict lp_reachability_get(const struct lp_reachability *reachability, int rank);

/* Whether there is such a new one. */
bool lp_reachability_is_in_doubt(const struct lp_reachability *reachability, int rank);

#endif
