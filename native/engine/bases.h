/* Before a broadcast sends differences, the ranks make sure that they hold the same bases.
 *
 * They compare fingerprints, so nothing has been written yet. An array whose base differs anywhere
 * loses it on all ranks, and travels whole. */
#ifndef LP_ENGINE_BASES_H
#define LP_ENGINE_BASES_H

#include "engine/log.h"
#include "reduce/executor.h"

/* Of one array. The ranks take the maximum of each field. */
struct lp_base_claim {
    uint64_t fingerprint, complement; /* they stay complements only if all ranks have the same */
    uint64_t roots;                   /* 0 on the others */
};

enum { LP_BASE_CLAIM_WORDS = sizeof(struct lp_base_claim) / sizeof(uint64_t) };

/* Sets the claims, which are zero at first, of the segments that have a base. */
lpcoll_result lp_bases_claim(const struct lp_call *call, int rank, struct lp_executor *executor,
                             struct lp_base_claim *claims);

/* Takes away the bases on which the ranks differ, and warns if this rank's are not the root's. */
void lp_bases_settle(struct lp_call *call, const struct lp_base_claim *own,
                     const struct lp_base_claim *agreed, struct lp_engine_log *log);

#endif
