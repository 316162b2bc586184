/* What a call's arrays and codecs amount to, for the cost model. */
#ifndef LP_CALL_WORKLOAD_H
#define LP_CALL_WORKLOAD_H

#include "codec/codec.h"
#include "schedule/cost.h"

/* `count` values, which take `value_bytes` each where they travel exact. */
void lp_workload_add(struct lp_workload *workload, const struct lp_codec *codec, uint64_t count,
                     size_t value_bytes);

/* lp_model_choose, for a model that never changes. */
const struct lp_algorithm *lp_workload_algorithm(const struct lp_workload *workload,
                                                 const struct lp_model *model);

#endif
