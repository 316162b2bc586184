/* Opening and closing an engine. */
#ifndef LP_ENGINE_SETUP_H
#define LP_ENGINE_SETUP_H

#include "engine/engine.h"

/* Collective. The engine is zero but for its options, which are complete. Close and free it even
 * after a failure. `outage_seconds` is as in lp_waiter, for set-up. */
lpcoll_result lp_engine_open(struct lp_engine *engine, int rank, int size,
                             lpcoll_allgather_fn allgather, void *context, double outage_seconds);

/* Leaves the group. The monitor and the topology stay, for late callers, until lp_engine_free. */
void lp_engine_close(struct lp_engine *engine);
void lp_engine_free(struct lp_engine *engine);

#endif
