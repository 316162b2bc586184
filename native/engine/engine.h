/* One rank's connections and memory, on which one thread at a time runs calls. */
#ifndef LP_ENGINE_ENGINE_H
#define LP_ENGINE_ENGINE_H

#include "engine/log.h"
#include "engine/pipeline.h"
#include "engine/threads.h"
#include "reduce/cpu_executor.h"

enum { LP_SCHEDULES_KEPT = 8 };

struct lp_engine {
    lpcoll_options options;
    int rank;
    struct lp_peers peers;
    struct lp_topology topology;
    struct lp_model model;
    struct lp_monitor *monitor;
    struct lp_links links;
    struct lp_backoff backoff;
    struct lp_engine_log log;
    struct lp_telemetry telemetry;

    struct lp_schedule schedules[LP_SCHEDULES_KEPT];
    unsigned schedules_built;
    struct lp_pipeline_memory memory;
    struct lp_cpu cpu;
    size_t pool_window_tiles; /* what the rank with the most threads needs, for a codec */
    /* In bit/s, for one rank: between hosts or, on one host, within it. 0 if it is unknown. */
    double usable_rate;
    struct lp_slowness slowness;
    struct lp_executor *cuda_executor; /* NULL until a call needs it */
    uint64_t calls;
    uint64_t bytes_sent;
};

/* A failure ends the communicator. */
lpcoll_result lp_engine_run(struct lp_engine *engine, struct lp_call *call, bool on_callers_thread,
                            lpcoll_stats *stats);

/* ---- For setup.c ---- */

struct lp_waiter lp_engine_waiter(struct lp_engine *engine, const struct lp_signature *signature,
                                  bool on_callers_thread);

/* An exact all-reduce in place, as a part of the waiter's call. Unless `counted` is NULL, its
 * bytes count as that wire's. */
lpcoll_result lp_engine_agree(struct lp_engine *engine, struct lp_waiter *waiter, double *numbers,
                              size_t count, lpcoll_op op, struct lp_wire *counted);

#endif
