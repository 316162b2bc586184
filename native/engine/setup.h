/* Opening and closing an engine. */
#ifndef LP_ENGINE_SETUP_H
#define LP_ENGINE_SETUP_H

#include "engine/engine.h"

/* How a set-up differs from the usual one, for which all is zero. */
struct lp_setup {
    double outage_seconds; /* as in lp_waiter */
    double timeout;        /* in place of the options' */
    struct lp_port *port;  /* to listen at */
};

/* Collective. The engine is zero but for its options, which are complete. Close and free it even
 * after a failure. */
lpcoll_result lp_engine_open(struct lp_engine *engine, int rank, int size,
                             lpcoll_allgather_fn allgather, void *context, struct lp_setup setup);

/* Leaves the group. The monitor and the topology stay, for late callers, until lp_engine_free. */
void lp_engine_close(struct lp_engine *engine);
void lp_engine_free(struct lp_engine *engine);

#endif
