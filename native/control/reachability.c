#include "control/reachability.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/util.h"

static const double refutation_seconds = 1.5;

enum { VERDICT_MASK = 3, LAST_EPOCH = UINT16_MAX & ~VERDICT_MASK };

lpcoll_result lp_reachability_init(struct lp_reachability *reachability, int rank, int size)
{
    *reachability = (struct lp_reachability){
        rank, size, lp_allocate(lp_round_up((uint64_t)size, LP_PAGE_RANKS), sizeof(uint16_t)),
        .since = lp_allocate((size_t)size, sizeof(double))};
    return reachability->epochs && reachability->since ? LPCOLL_SUCCESS : LPCOLL_ERROR_SYSTEM;
}

void lp_reachability_free(struct lp_reachability *reachability)
{
    free(reachability->epochs);
    free(reachability->since);
}

/* The last epoch is a reachable one, so that any verdict can be taken back. */
static void raise_epoch(struct lp_reachability *reachability, int rank, unsigned epoch)
{
    if (epoch <= reachability->epochs[rank] || epoch > LAST_EPOCH)
        return;
    reachability->epochs[rank] = (uint16_t)epoch;
    reachability->since[rank] = lp_running_time();
    reachability->changed |= 1U << rank / LP_PAGE_RANKS;
    reachability->non_zero |= 1U << rank / LP_PAGE_RANKS;
}

void lp_reachability_set(struct lp_reachability *reachability, int rank, enum lp_verdict verdict)
{
    unsigned epoch = reachability->epochs[rank];
    if (verdict == LP_REACHABLE)
        raise_epoch(reachability, rank, (unsigned)lp_round_up(epoch, VERDICT_MASK + 1));
    else
        raise_epoch(reachability, rank, (epoch & ~(unsigned)VERDICT_MASK) | verdict);
}

void lp_reachability_merge(struct lp_reachability *reachability, int page,
                           const struct lp_epochs *heard)
{
    int first = page * LP_PAGE_RANKS;
    for (int rank = first; rank < LP_MIN(first + LP_PAGE_RANKS, reachability->size); rank++)
        raise_epoch(reachability, rank, heard->of[rank - first]);
    lp_reachability_set(reachability, reachability->rank, LP_REACHABLE);
}

bool lp_reachability_is_in_doubt(const struct lp_reachability *reachability, int rank)
{
    return (reachability->epochs[rank] & VERDICT_MASK) != LP_REACHABLE &&
           lp_running_time() - reachability->since[rank] < refutation_seconds;
}

enum lp_verdict lp_reachability_get(const struct lp_reachability *reachability, int rank)
{
    if (lp_reachability_is_in_doubt(reachability, rank))
        return LP_REACHABLE;
    return LP_MIN(reachability->epochs[rank] & VERDICT_MASK, LP_LOST);
}
