/* Where a rank's time goes: the one place in which calls are timed, for the statistics, the search
 * for stragglers, and the trace. A short call reads the clock twice for it. */
#ifndef LP_TELEMETRY_TELEMETRY_H
#define LP_TELEMETRY_TELEMETRY_H

#include "telemetry/peer_counters.h"
#include "telemetry/sampler.h"
#include "telemetry/stragglers.h"
#include "telemetry/trace.h"

/* All zero at first. But for `peers` and `trace`, it belongs to the thread that runs a collective.
 */
struct lp_telemetry {
    struct lp_peer_counters *peers; /* by rank; they outlast the close */
    struct lp_trace *trace;         /* or NULL */
    struct lp_monitor *monitor;
    const struct lp_survey *survey;
    int rank;
    bool samples_links;

    /* Of the call that runs. */
    double start, wait_seconds, codec_seconds;
    bool wants_samples, is_sampling;

    double opened_at, finished_at;
    uint64_t process_waited, waited_outside; /* of lp_process_waits, what has been counted */
    struct lp_time_totals totals, totals_at[LP_CALLS_REMEMBERED];
    bool has_failed;

    struct lp_trace_settings settings;
    struct lp_sampler sampler;
    struct lp_stragglers stragglers; /* on rank 0 */
};

/* Before the ranks meet. Close and free it even after a failure. */
lpcoll_result lp_telemetry_init(struct lp_telemetry *telemetry, int rank, int size);

/* At the end of set-up, whose waiter this is. */
lpcoll_result lp_telemetry_open(struct lp_telemetry *telemetry, const struct lp_links *links,
                                const struct lp_topology *topology, struct lp_waiter *waiter);

/* Before the monitor stops. */
void lp_telemetry_close(struct lp_telemetry *telemetry);
void lp_telemetry_free(struct lp_telemetry *telemetry);

/* After pairs have connected. */
void lp_telemetry_note_links(struct lp_telemetry *telemetry);

/* ---- A collective, in this order ---- */

void lp_telemetry_begin(struct lp_telemetry *telemetry, const struct lp_signature *signature,
                        double now);

/* On a GPU, once the caller's stream has come to the call. */
void lp_telemetry_note_arrival(struct lp_telemetry *telemetry);

/* The sampler for the call's own schedule, or NULL. */
struct lp_sampler *lp_telemetry_sampler(struct lp_telemetry *telemetry,
                                        const struct lp_schedule *schedule);

/* For lp_waiter.on_pause. */
void lp_telemetry_note_pause(void *observer, struct lp_pause pause);
void lp_telemetry_note_codec(struct lp_telemetry *telemetry, double since, double until);

/* Fills in the times. */
void lp_telemetry_end(struct lp_telemetry *telemetry, lpcoll_stats *stats, double now);

/* In its place, with this thread's latest error. */
void lp_telemetry_fail(struct lp_telemetry *telemetry, uint64_t call);

/* ---- A send or receive; one thread at a time ---- */

/* `stats` has its times. */
void lp_telemetry_count_message(struct lp_telemetry *telemetry, int peer,
                                const lpcoll_stats *stats);

#endif
