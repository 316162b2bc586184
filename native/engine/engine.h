/* One rank's connections and memory, on which one thread at a time runs calls. */
#ifndef LP_ENGINE_ENGINE_H
#define LP_ENGINE_ENGINE_H

#include "engine/pipeline.h"

enum { LP_SCHEDULES_KEPT = 8, LP_CALLS_LOGGED_KEPT = 256 };

struct lp_engine {
    lpcoll_options options;
    int rank;
    struct lp_peers peers;
    struct lp_topology topology;
    struct lp_model model;
    struct lp_monitor *monitor;
    struct lp_links links;
    struct lp_backoff patience;

    struct lp_schedule schedules[LP_SCHEDULES_KEPT];
    unsigned schedules_built;
    struct lp_pipeline_memory memory;
    uint64_t calls;
    uint64_t bytes_sent;
    uint64_t logged_hashes[LP_CALLS_LOGGED_KEPT];
    unsigned calls_logged;
    unsigned kinds_logged; /* of links */
};

/* Collective. The engine is zero but for its options, which are complete. Close and free it even
 * after a failure. */
lpcoll_result lp_engine_open(struct lp_engine *engine, int rank, int size,
                             lpcoll_allgather_fn allgather, void *context);

/* A failure ends the communicator. */
lpcoll_result lp_engine_run(struct lp_engine *engine, struct lp_call *call, bool on_callers_thread,
                            lpcoll_stats *stats);

/* Leaves the group. The monitor and the topology stay, for late callers, until lp_engine_free. */
void lp_engine_close(struct lp_engine *engine);
void lp_engine_free(struct lp_engine *engine);

#endif
