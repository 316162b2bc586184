/* The ops that all executors for arrays on the host share. */
#ifndef LP_REDUCE_HOST_ARRAYS_H
#define LP_REDUCE_HOST_ARRAYS_H

#include "reduce/executor.h"

lpcoll_result lp_host_scan(struct lp_executor *self, const void *values, size_t bytes,
                           lp_chunk_fn *consume, void *context);
void lp_host_clear_residuals(const struct lp_call *call);

#endif
