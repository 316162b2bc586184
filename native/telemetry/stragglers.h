/* Rank 0's part in finding what slows a job down: it starts surveys, has their reports judged, and
 * warns once of each late rank and each slow link. */
#ifndef LP_TELEMETRY_STRAGGLERS_H
#define LP_TELEMETRY_STRAGGLERS_H

#include "control/monitor.h"
#include "schedule/topology.h"
#include "telemetry/late_rank.h"
#include "telemetry/slow_link.h"

struct lp_stragglers {
    const lpcoll_options *options;
    const struct lp_peers *peers;
    const struct lp_topology *topology;
    struct lp_monitor *monitor;

    /* Zero at first. Times are since set-up. */
    double next_survey, asked_at;
    uint64_t asked_in, named_call;
    bool is_open;
    struct lp_late_ranks late;
    struct lp_slow_link suspect;
    int suspected_times;
    struct lp_host_record {
        uint64_t suspected_in; /* the latest survey's call, or 0 */
        bool was_named;
    } * hosts;
};

/* The first four members are set. Free it even after a failure. */
lpcoll_result lp_stragglers_init(struct lp_stragglers *stragglers);
void lp_stragglers_free(struct lp_stragglers *stragglers);

/* At the end of a call, once `next_survey` has come. */
void lp_stragglers_advance(struct lp_stragglers *stragglers, uint64_t call, double elapsed);

#endif
