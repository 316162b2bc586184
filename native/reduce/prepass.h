/* The first phase of a call with scale=aps: one exponent for each array, agreed by a maximum. */
#ifndef LP_REDUCE_PREPASS_H
#define LP_REDUCE_PREPASS_H

#include "reduce/reducer.h"

/* One for each array, as low as can be, for free(). NULL if there is no memory. */
int32_t *lp_aps_exponents(const struct lp_call *call);

/* Raises each of `exponents` to what this rank's array needs. */
lpcoll_result lp_aps_propose(const struct lp_call *call, struct lp_reducer_memory *workspace,
                             int32_t *exponents);

/* Sets the segments' shifts. */
void lp_aps_apply(struct lp_call *call, const int32_t *exponents);

#endif
