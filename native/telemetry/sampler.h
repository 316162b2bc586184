/* Measures the links to other hosts from the traffic of a call.
 *
 * How long a rank waits for a peer says nothing of their link: the peer may be waiting too. So in
 * some calls, a sender that has nothing else to do looks at what the other host has acknowledged.
 * Only time in which bytes were on their way counts against a link. */
#ifndef LP_TELEMETRY_SAMPLER_H
#define LP_TELEMETRY_SAMPLER_H

#include "control/report.h"
#include "link/links.h"
#include "schedule/schedule.h"

struct lp_sampled_link {
    uint64_t schedule;    /* the latest that has used it, by the sampler's count */
    uint64_t sent_before; /* the call; for the trace */
    struct lp_delivery before, latest;
    struct lp_link_sample since_ack, in_call, unreported;
};

struct lp_sampler {
    const struct lp_links *links;
    struct lp_sampled_link *by_peer; /* NULL until a call is sampled */
    uint64_t large_calls, schedules;
    double unreported_seconds;

    /* Of the call that is sampled. */
    int *peers;
    int peer_count, busy_count;
    double began, latest, changed_at;
};

void lp_sampler_free(struct lp_sampler *sampler);

/* For every call. All ranks choose the same ones, so that their samples can be compared. */
bool lp_sampler_chooses(struct lp_sampler *sampler, const struct lp_signature *signature);

/* Once the schedule's peers are connected. False if there is no memory for it. */
bool lp_sampler_begin(struct lp_sampler *sampler, const struct lp_schedule *schedule);

/* While the rank waits. Returns how long it may sleep before the next; 0 for any time. */
double lp_sampler_sample(struct lp_sampler *sampler);

/* Afterwards, `in_call` holds what the call has shown of each of `peers`. */
void lp_sampler_end(struct lp_sampler *sampler);

/* Moves what has been found since the last report into this one. */
void lp_sampler_report(struct lp_sampler *sampler, struct lp_report *report);

#endif
