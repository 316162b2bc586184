/* The first phase of a call whose codecs need to know something of whole arrays on all ranks: see
 * lp_prepass. For each op in call->prepass_ops, every rank measures its arrays, an all-reduce with
 * that op joins the measures, and every rank applies them. */
#ifndef LP_REDUCE_PREPASS_H
#define LP_REDUCE_PREPASS_H

#include "reduce/executor.h"

/* `measures` has one for each array of the signature, zero at first. This joins the rank's own into
 * them. */
lpcoll_result lp_prepass_measure(const struct lp_call *call, lpcoll_op op,
                                 struct lp_executor *executor, struct lp_scratch *scratch,
                                 double *measures);

void lp_prepass_apply(struct lp_call *call, lpcoll_op op, const double *measures);

#endif
